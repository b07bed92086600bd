const ROW_HEIGHT = 44;
const fateOf = (row) => (row.dropped ? "dropped" : row.flagged ? "flagged" : "");

/** The episodes beside the open one. Only the rows in view have elements. */
class EpisodeList {
  constructor(box, episodes) {
    Object.assign(this, { box, episodes });
    box.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(box);
  }

  scrollToCurrent() {
    const { box, episodes } = this;
    this.draw();
    const top = episodes.shown.indexOf(episodes.current) * ROW_HEIGHT;
    box.scrollTop = clamp(box.scrollTop, top + ROW_HEIGHT - box.clientHeight, top);
  }

  draw() {
    const { box, episodes } = this;
    if (!box.clientHeight) return; // the grid is shown
    box.firstChild.style.height = `${episodes.shown.length * ROW_HEIGHT}px`;
    const first = Math.floor(box.scrollTop / ROW_HEIGHT);
    episodes.inView = episodes.shown.slice(first, first + Math.ceil(box.clientHeight / ROW_HEIGHT) + 1);
    box.firstChild.replaceChildren(...episodes.inView.map((row, n) => this.line(row, first + n)));
    episodes.readDetails();
  }

  line(row, place) {
    const line = element(
      "div",
      {
        className: `row ${fateOf(row)}`,
        role: "option",
        ariaSelected: String(row === this.episodes.current),
        title: `${taskOf(row)}\n${row.reason}`,
      },
      element("span", { className: "tick", title: "reviewed" }, row.reviewed ? "✓" : ""),
      element("b", {}, String(row.id)),
      element("span", {}, taskOf(row)),
      element("span", { className: "quiet" }, lengthOf(row)),
      element("span", { className: "why" }, row.reason),
    );
    line.style.cssText = `top:${place * ROW_HEIGHT}px;height:${ROW_HEIGHT}px`;
    // Not on a click: the rows may be drawn anew between the press and the release.
    line.addEventListener("pointerdown", () => this.episodes.choose(row));
    return line;
  }
}
