function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A JPEG's pixels; null if it is empty, as a camera's that cannot be read is. */
const decodeJpeg = (jpeg) => createImageBitmap(new Blob([jpeg])).catch(() => null);

/** One frame with a caption, and the boxes that flags have put on it. */
class Picture {
  canvas = element("canvas");
  boxes = svgElement("svg", { class: "boxes" });
  caption = element("figcaption");
  figure = element("figure", {}, this.canvas, this.boxes, this.caption);

  /** A box is [left, top, right, bottom], in fractions of the picture. */
  show(bitmap, caption, boxes = []) {
    const { width, height } = bitmap ?? { width: 1, height: 1 };
    Object.assign(this.canvas, { width, height });
    if (bitmap) this.canvas.getContext("2d").drawImage(bitmap, 0, 0);
    bitmap?.close();
    this.caption.textContent = caption;
    this.boxes.setAttribute("viewBox", `0 0 ${width} ${height}`); // so it is fitted as the canvas is
    const outline = ([left, top, right, bottom]) =>
      svgElement("rect", {
        x: left * width,
        y: top * height,
        width: (right - left) * width,
        height: (bottom - top) * height,
      });
    this.boxes.replaceChildren(...(bitmap ? boxes.map(outline) : []));
  }
}
