const DETAILS_PER_QUESTION = 2000; // the kernel answers with as many as it can read at once
const taskOf = (row) => row.task ?? row.recordedTask ?? "";
const shareLeft = (row) => (row.frames ? row.after / row.frames : 1);
const isSettled = (row) => row.reviewed || row.dropped;
const lacksDetails = (row) => row.recordedTask === undefined;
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
  "worst first": (a, b) => isSettled(a) - isSettled(b) || a.index - b.index,
  "by episode": (a, b) => (typeof a.id === "number" ? a.id - b.id : collated(a.id, b.id)),
  "by task": (a, b) => collated(taskOf(a), taskOf(b)),
  "most cut": (a, b) => shareLeft(a) - shareLeft(b),
  longest: (a, b) => b.after - a.after,
  shortest: (a, b) => a.after - b.after,
};
const ORDERS_BY_DETAILS = ["by task", "longest", "shortest"];

/** The ranges of episodes that a search such as "3-9, 12" names; null if it is other text. */
function rangesIn(search) {
  const parts = search.split(/[, ]+/).filter(Boolean);
  if (!parts.length || !parts.every((part) => /^\d+(-\d*)?$/.test(part))) return null;
  return parts.map((part) => part.split("-").filter(Boolean).map(Number));
}

function matcher(search) {
  const ranges = rangesIn(search);
  if (!ranges) return (row) => `${row.id}\n${taskOf(row)}\n${row.reason}`.toLowerCase().includes(search);
  return (row) => {
    const number = Number(String(row.id).match(/\d+$/)?.[0]);
    return ranges.some(([low, high = low]) => low <= number && number <= high);
  };
}

/**
 * All episodes, and which of them are shown, current and selected. The current one is always
 * among those shown, so that no command reaches an episode that a search has hidden.
 */
class Episodes {
  rows = []; // worst first; a row's `index` is its place here, and names it to the kernel
  shown = [];
  current = null;
  selected = new Set();
  inView = [];
  readsAll = false; // whether every episode's details may be read before anybody needs them

  constructor(parts, ask, { onChange, onMove, onError }) {
    Object.assign(this, { parts, ask, onChange, onMove, onError });
    parts.filter.append(...Object.keys(FILTERS).map((name) => new Option(name)));
    parts.order.append(...Object.keys(ORDERS).map((name) => new Option(name)));
    for (const control of [parts.search, parts.filter, parts.order]) {
      control.addEventListener("input", () => this.arrange());
    }
  }

  get search() {
    return this.parts.search.value.trim().toLowerCase();
  }

  get selectedAndShown() {
    return this.shown.filter((row) => this.selected.has(row));
  }

  /** Take in changed rows. They keep their places, so that nothing jumps under the hand. */
  update(changes) {
    for (const change of changes) {
      const row = Object.assign((this.rows[change.index] ??= {}), change);
      row.frames ??= row.recordedFrames ?? null; // some formats declare no lengths
      row.after ??= row.frames;
    }
    this.onChange();
  }

  matching() {
    return this.rows.filter(FILTERS[this.parts.filter.value]).filter(matcher(this.search));
  }

  arrange() {
    this.shown = this.matching().sort(ORDERS[this.parts.order.value]);
    if (!this.shown.includes(this.current)) this.current = this.shown[0] ?? null;
    this.onMove({ toTop: true });
    this.readDetails();
  }

  choose(row) {
    if (!this.shown.includes(row)) return;
    this.current = row;
    this.onMove({ toTop: false });
  }

  neighbour(step) {
    return this.shown[clamp(this.shown.indexOf(this.current) + step, 0, this.shown.length - 1)];
  }

  // An episode's details, which are its task and its length, may lie in its own file.

  get searchesTasks() {
    return this.search !== "" && !rangesIn(this.search);
  }

  get needsAllDetails() {
    return this.searchesTasks || ORDERS_BY_DETAILS.includes(this.parts.order.value);
  }

  get isIncomplete() {
    return this.needsAllDetails && this.rows.some(lacksDetails);
  }

  wantedDetails() {
    const others = this.readsAll || this.needsAllDetails ? this.rows : [];
    const wanted = new Set([...this.inView, ...others].filter(lacksDetails));
    return [...wanted].slice(0, DETAILS_PER_QUESTION).map((row) => row.index);
  }

  async readDetails() {
    if (this.reading) return;
    this.reading = true;
    try {
      for (let indices; (indices = this.wantedDetails()).length; ) {
        this.takeDetails((await this.ask("details", { indices })).details);
      }
    } catch (error) {
      this.onError(error);
    } finally {
      this.reading = false;
    }
  }

  /** Episodes that now fit the search go to the end, so that the others stay in their places. */
  takeDetails(details) {
    const wasIncomplete = this.isIncomplete;
    this.update(details);
    if (!wasIncomplete) return;
    if (!this.isIncomplete && ORDERS_BY_DETAILS.includes(this.parts.order.value)) return this.arrange();
    this.shown = [...new Set([...this.shown, ...this.matching()])];
    if (!this.current) this.choose(this.shown[0]);
    this.onChange();
  }

  describeCount() {
    const read = this.rows.length - this.rows.filter(lacksDetails).length;
    const progress = this.isIncomplete ? ` (${counted(read)} of ${counted(this.rows.length)} read)` : "";
    return counted(this.shown.length) + progress;
  }

  /** The share that is saved is given only once every length is known. */
  describeTotals() {
    const { rows } = this;
    const sum = (key) => rows.reduce((total, row) => total + row[key], 0);
    const phrases = [
      `${counted(sum("reviewed"))} of ${counted(rows.length)} reviewed`,
      `${counted(sum("dropped"))} dropped`,
    ];
    if (sum("frames") && rows.every((row) => row.frames !== null)) {
      const percent = Math.round(100 * (1 - sum("after") / sum("frames")));
      phrases.push(percent < 0 ? `${-percent}% longer` : `${percent}% shorter`);
    }
    return phrases.join(", ");
  }
}
