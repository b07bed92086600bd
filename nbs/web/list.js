const ROW_HEIGHT = 44;
const taskOf = (row) => row.task ?? row.recordedTask ?? "";
const shareLeft = (row) => (row.frames ? row.after / row.frames : 1);
const lengthOf = ({ frames, after }) =>
  frames === null ? "" : after === frames ? `${frames}` : `${frames} → ${after}`;
const collated = new Intl.Collator("en", { numeric: true }).compare;

const FILTERS = {
  all: () => true,
  flagged: (row) => row.flagged,
  "not reviewed": (row) => !row.reviewed,
  reviewed: (row) => row.reviewed,
  dropped: (row) => row.dropped,
};
const ORDERS = {
  "worst first": (a, b) => a.index - b.index,
  "by episode": (a, b) => (typeof a.id === "number" ? a.id - b.id : collated(a.id, b.id)),
  "by task": (a, b) => collated(taskOf(a), taskOf(b)),
  "most cut": (a, b) => shareLeft(a) - shareLeft(b),
  longest: (a, b) => b.after - a.after,
  shortest: (a, b) => a.after - b.after,
};

/** The test for a search: numbers and ranges name episodes, and other text is looked for. */
function matcher(typed) {
  const text = typed.trim().toLowerCase();
  if (/^\d+(-\d+)?([, ]+\d+(-\d+)?)*$/.test(text)) {
    const ranges = text.split(/[, ]+/).map((part) => part.split("-").map(Number));
    return (row) => {
      const number = Number(String(row.id).match(/\d+$/)?.[0]);
      return ranges.some(([low, high = low]) => low <= number && number <= high);
    };
  }
  return (row) => `${row.id}\n${taskOf(row)}\n${row.reason}`.toLowerCase().includes(text);
}

/** All episodes. Only the rows in view have elements, so their number hardly matters. */
class EpisodeList {
  rows = []; // worst first; a row's `index` is its place here, and names it to the kernel
  shown = [];
  current = null;

  constructor(parts, onOpen, onArranged) {
    Object.assign(this, { parts, onOpen, onArranged });
    parts.filter.append(...Object.keys(FILTERS).map((name) => new Option(name)));
    parts.order.append(...Object.keys(ORDERS).map((name) => new Option(name)));
    for (const control of [parts.search, parts.filter, parts.order]) {
      control.addEventListener("input", () => {
        parts.list.scrollTop = 0;
        this.arrange();
      });
    }
    parts.list.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(parts.list);
  }

  /** Take in changed rows. They keep their places, so that nothing jumps under the hand. */
  update(rows) {
    for (const row of rows) this.rows[row.index] = Object.assign(this.rows[row.index] ?? {}, row);
    this.draw();
  }

  arrange() {
    const { search, filter, order, count } = this.parts;
    this.shown = this.rows.filter(FILTERS[filter.value]).filter(matcher(search.value));
    this.shown.sort(ORDERS[order.value]);
    count.textContent = counted(this.shown.length);
    this.draw();
    this.onArranged();
  }

  neighbour(step) {
    return this.shown[this.shown.indexOf(this.current) + step];
  }

  choose(row) {
    this.current = row;
    const { list } = this.parts;
    const top = this.shown.indexOf(row) * ROW_HEIGHT;
    if (top >= 0) list.scrollTop = clamp(list.scrollTop, top + ROW_HEIGHT - list.clientHeight, top);
    this.draw();
  }

  draw() {
    const { list } = this.parts;
    list.firstChild.style.height = `${this.shown.length * ROW_HEIGHT}px`;
    const first = Math.floor(list.scrollTop / ROW_HEIGHT);
    const inView = this.shown.slice(first, first + Math.ceil(list.clientHeight / ROW_HEIGHT) + 1);
    list.firstChild.replaceChildren(...inView.map((row, n) => this.line(row, first + n)));
  }

  line(row, place) {
    const line = element(
      "div",
      {
        className: `row ${row.dropped ? "dropped" : row.flagged ? "flagged" : ""}`,
        role: "option",
        ariaSelected: String(row === this.current),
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
    line.addEventListener("pointerdown", () => this.onOpen(row));
    return line;
  }
}
