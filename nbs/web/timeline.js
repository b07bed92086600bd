const DRAG_PIXELS = 4; // a shorter move is a click
const EDGE_PIXELS = 6;
const rangeOf = ({ dataset }) => [+dataset.start, +dataset.stop];

/** Adds a cursor and a selection to the timeline that the kernel has drawn. */
class Timeline {
  selection = null; // [start, stop], without its end
  isMarked = false; // whether keys made the selection; a click then only moves the cursor
  cursor = element("div", { className: "cursor" });
  marker = element("div", { className: "selection", hidden: true });

  constructor(box, { onSeek, onSelect, onMove, onFlag }) {
    Object.assign(this, { box, onSeek, onSelect, onMove, onFlag });
    box.addEventListener("pointerdown", (event) => {
      if (!event.button && !event.target.closest(".legend")) this.press(event);
    });
  }

  load(html, frames) {
    this.frames = frames;
    this.box.innerHTML = html; // its template has escaped all of the dataset's text
    this.overlay = this.box.querySelector(".overlay");
    this.overlay.append(this.marker, this.cursor);
  }

  spans(selector) {
    return [...this.box.querySelectorAll(selector)];
  }

  spanAt(frame, selector) {
    return this.spans(selector).find(({ dataset }) => +dataset.start <= frame && frame < +dataset.stop);
  }

  showCursor(frame) {
    this.cursor.style.left = `${(100 * (frame + 0.5)) / this.frames}%`;
  }

  markStart(frame) {
    this.select([frame, Math.max(this.selection?.[1] ?? 0, frame + 1)], true);
  }

  /** Before the start, this selects from here to there. */
  markEnd(frame) {
    const start = this.selection?.[0] ?? 0;
    this.select([Math.min(start, frame), Math.max(start, frame) + 1], true);
  }

  select(range, isMarked = false) {
    this.isMarked = isMarked;
    this.selection = range && range[0] < range[1] ? range : null;
    this.marker.hidden = !this.selection;
    if (this.selection) {
      const [start, stop] = range.map((frame) => (100 * frame) / this.frames);
      this.marker.style.cssText = `left:${start}%;width:${stop - start}%`;
    }
    this.onSelect();
  }

  /** A click seeks, or follows a flag. A drag selects, or moves the cut or the speed under it, or one of its ends. */
  press(down) {
    const { left, width } = this.overlay.getBoundingClientRect();
    const frameAt = (x) => clamp(((x - left) / width) * this.frames, 0, this.frames);
    const span = down.target.closest(".span.cut, .span.speed");
    const flag = down.target.closest(".span.flag");
    const old = span && rangeOf(span);
    const from = frameAt(down.clientX);
    const dragged = span ? this.mover(span, old, down.clientX) : this.selector(from);
    let isDrag = false;
    const move = ({ clientX }) => {
      isDrag ||= Math.abs(clientX - down.clientX) >= DRAG_PIXELS;
      if (!isDrag) return;
      this.select(dragged(frameAt(clientX) - from));
      this.onSeek(frameAt(clientX));
    };
    const release = () => {
      this.box.removeEventListener("pointermove", move);
      if (!isDrag && flag && !this.isMarked) this.onFlag(flag.dataset.text);
      if (!isDrag || !span || !this.selection) return;
      this.onMove(span.matches(".cut") ? "move_cut" : "move_speed", old, this.selection);
    };
    if (!this.isMarked) this.select(old);
    this.onSeek(from);
    this.box.setPointerCapture(down.pointerId);
    this.box.addEventListener("pointermove", move);
    this.box.addEventListener("pointerup", release, { once: true });
  }

  selector(from) {
    return (by) => [from, from + by].map(Math.round).sort((a, b) => a - b);
  }

  mover(span, [start, stop], x) {
    const { left, right, width } = span.getBoundingClientRect();
    const edge = Math.min(EDGE_PIXELS, width / 2);
    if (x < left + edge) return (by) => [clamp(Math.round(start + by), 0, stop - 1), stop];
    if (x > right - edge) return (by) => [start, clamp(Math.round(stop + by), start + 1, this.frames)];
    return (by) => {
      const shift = clamp(Math.round(by), -start, this.frames - stop);
      return [start + shift, stop + shift];
    };
  }
}
