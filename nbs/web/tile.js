/** One episode in the grid. Its elements last, so that a click survives a redrawing. */
class Tile {
  loaded = null; // what its pictures were asked for

  constructor(row) {
    this.row = row;
    this.pictures = element("div", { className: "pictures" });
    this.task = element("span");
    this.length = element("span", { className: "quiet" });
    this.tick = element("span", { className: "tick", title: "reviewed" }, "✓");
    this.why = element("div", { className: "why" });
    const open = element("button", { className: "open", tabIndex: -1 }, "Open");
    const name = element("b", {}, String(row.id));
    const line = element("div", { className: "line" }, name, this.tick, this.task, this.length);
    this.element = element("div", { role: "option" }, this.pictures, line, this.why, open);
    this.element.dataset.id = row.id;
  }

  describe(isSelected, isCurrent) {
    const { row } = this;
    this.element.className = `tile ${fateOf(row)} ${isCurrent ? "current" : ""}`;
    this.element.ariaSelected = String(isSelected);
    this.element.title = `${taskOf(row)}\n${row.reason}`;
    this.tick.hidden = !row.reviewed;
    for (const [part, text] of [[this.task, taskOf(row)], [this.length, lengthOf(row)], [this.why, row.reason]]) {
      if (part.textContent !== text) part.textContent = text;
    }
  }

  /** Show the kernel's answer: stills with their `jpegs`, or else curves, and any note. */
  async fill({ stills, curves, frames, note }, jpegs) {
    const bitmaps = await Promise.all(jpegs.map(decodeJpeg));
    const shown = stills.map(({ camera, frame, boxes }, n) => {
      const picture = new Picture();
      picture.show(bitmaps[n], String(frame), boxes);
      picture.figure.title = `Frame ${frame} of ${camera}`;
      return picture.figure;
    });
    if (curves.length) {
      const paths = curves.map(({ path, style }) => svgElement("path", { d: path, class: style }));
      const view = { class: "motion", viewBox: `0 -6 ${frames} 112`, preserveAspectRatio: "none" };
      shown.push(svgElement("svg", view, ...paths));
    }
    if (note) shown.push(element("p", { title: note }, note));
    this.pictures.replaceChildren(...shown);
  }
}
