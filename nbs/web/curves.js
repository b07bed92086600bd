const VALUE_DIGITS = 4; // significant ones; enough to tell a frame from the next
const VALUE_WIDTH = 8; // characters, for which the legend keeps room

function formatValue(value) {
  if (!Number.isFinite(value)) return "–";
  const plain = String(+value.toPrecision(VALUE_DIGITS));
  return plain.length > VALUE_WIDTH ? value.toExponential(2) : plain;
}

/** Fills the timeline's legends with the values at the cursor, and lets curves be shown alone. */
class Curves {
  alone = []; // the keys of the curves that are shown; empty for all
  values = new Map();
  outputs = [];

  constructor(box, onChoose) {
    Object.assign(this, { box, onChoose });
    box.addEventListener("click", ({ target, shiftKey }) => {
      const entry = target.closest(".legend :is(.key, .group)");
      if (entry) this.toggle(this.keysOf(entry), shiftKey);
    });
  }

  /** `numbers` has the values of each of `curves`, one after the other. */
  load(curves, numbers) {
    this.box.classList.toggle("follows-flag", Boolean(this.isFlags && this.alone.length));
    let start = 0;
    this.values = new Map(curves.map(([key, count]) => [key, numbers.subarray(start, (start += count))]));
    this.outputs = this.entries().map((entry) => [entry.dataset.value, entry.querySelector("output")]);
  }

  entries() {
    return [...this.box.querySelectorAll(".legend .key[data-value]")];
  }

  /** A group, such as an arm, has its values in every lane. */
  keysOf({ dataset }) {
    if (dataset.value) return [dataset.value];
    const members = this.entries().filter((entry) => entry.dataset.group === dataset.group);
    return members.map((entry) => entry.dataset.value);
  }

  toggle(keys, keepsOthers) {
    const others = this.alone.filter((key) => !keys.includes(key));
    const areShown = keys.every((key) => this.alone.includes(key));
    if (keepsOthers) this.show(areShown ? others : [...others, ...keys]);
    else this.show(areShown && !others.length ? [] : keys);
  }

  step(by) {
    const keys = [null, ...this.values.keys()]; // null stands for all
    const key = keys.at((Math.max(keys.indexOf(this.alone[0]), 0) + by) % keys.length);
    this.show(key ? [key] : []);
  }

  /** A flag's choice ends with its episode, and a person's lasts. */
  show(keys, isFlags = false) {
    Object.assign(this, { alone: keys, isFlags });
    this.onChoose();
  }

  leaveEpisode() {
    if (this.isFlags) this.alone = [];
  }

  showValues(frame) {
    for (const [key, output] of this.outputs) output.value = formatValue(this.values.get(key)?.[frame]);
  }
}
