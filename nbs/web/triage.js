/** The view in which many episodes are selected in the grid, and changed at once. */
class TriageView {
  anchor = null; // the row from which Shift selects

  constructor(screen) {
    const { parts, episodes } = screen;
    Object.assign(this, { screen, parts, episodes });
    this.grid = new Grid(parts, episodes, screen.ask, screen.onError);
    parts.grid.addEventListener("click", (event) => this.click(event));
    parts.grid.addEventListener("dblclick", ({ target }) => this.open(this.grid.rowAt(target)));
    parts.relabelForm.addEventListener("submit", () => this.change("task", { text: parts.newTask.value }));
  }

  /** What a command changes: the selected episodes, or else the current one. */
  get targets() {
    const { selectedAndShown, current } = this.episodes;
    return selectedAndShown.length || !current ? selectedAndShown : [current];
  }

  commands({ shiftKey }) {
    const { episodes, grid } = this;
    const move = (step) => () => this.moveTo(episodes.neighbour(step), shiftKey);
    return {
      left: move(-1),
      right: move(1),
      up: move(-grid.columns),
      down: move(grid.columns),
      pageUp: move(-grid.tilesPerPage),
      pageDown: move(grid.tilesPerPage),
      first: move(-Infinity),
      last: move(Infinity),
      toggle: () => this.toggle(episodes.current),
      selectAll: () => this.select(episodes.shown),
      selectNone: () => this.select([]),
      open: () => this.open(episodes.current),
      dropSelected: () => this.change("drop", { dropped: true }),
      keepSelected: () => this.change("drop", { dropped: false }),
      relabel: () => this.parts.newTask.select(),
      sort: () => (episodes.current = null, episodes.arrange()),
    };
  }

  click({ target, shiftKey }) {
    const row = this.grid.rowAt(target);
    if (!row) return;
    this.screen.focus();
    if (target.matches(".open")) return this.open(row);
    if (shiftKey) this.selectUpTo(row);
    else this.toggle(row);
  }

  open(row) {
    if (!row) return;
    this.episodes.current = row;
    this.screen.switchTo("episode");
  }

  moveTo(row, extendsSelection) {
    if (!row) return;
    if (extendsSelection) this.selectUpTo(row);
    else this.anchor = null;
    this.episodes.choose(row);
  }

  toggle(row) {
    if (!row) return;
    const selected = new Set(this.episodes.selected);
    if (!selected.delete(row)) selected.add(row);
    this.episodes.current = row; // without scrolling, since it may be under the pointer
    this.select(selected);
  }

  /** Add the range from the anchor, in place of the range that was last added from it. */
  selectUpTo(row) {
    const { episodes } = this;
    if (!episodes.shown.includes(this.anchor?.row)) {
      this.anchor = { row: episodes.current, selected: episodes.selected };
    }
    const ends = [this.anchor.row, row].map((end) => episodes.shown.indexOf(end));
    const range = episodes.shown.slice(Math.min(...ends), Math.max(...ends) + 1);
    episodes.selected = new Set([...this.anchor.selected, ...range]);
    episodes.current = row;
    this.screen.draw();
  }

  select(rows) {
    this.anchor = null;
    this.episodes.selected = new Set(rows);
    this.screen.draw();
  }

  /** The selection ends with the change, so that the next one cannot reach it by mistake. */
  async change(how, values) {
    const { targets, episodes } = this;
    const selected = episodes.selected;
    if (!targets.length) return;
    this.select([]);
    const isSaved = await this.screen.change(how, values, targets);
    if (!isSaved && !episodes.selected.size) this.select(selected);
  }

  showCurrent({ toTop }) {
    if (toTop) {
      this.anchor = null;
      this.parts.grid.scrollTop = 0;
      if (this.episodes.shown.length) this.episodes.current = this.episodes.shown[0];
    }
    this.grid.scrollToCurrent();
  }

  draw() {
    const { selectedAndShown: selected, current } = this.episodes;
    const single = current ? `Episode ${current.id}` : "No episode fits";
    this.parts.targets.textContent = selected.length ? `${counted(selected.length)} selected` : single;
    this.grid.draw();
  }
}
