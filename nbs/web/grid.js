const MIN_TILE_WIDTH = 260; // pixels; two pictures in which a can is still seen
const TILE_TEXT_HEIGHT = 70; // pixels, with the gaps between tiles
const PICTURE_SHAPE = 3 / 4; // height over width
const TILES_HELD = 300; // those that were last in view keep their pictures

/** Lays out the tiles that are in view, and asks for their pictures and no others. */
class Grid {
  tiles = new Map(); // by row, the most recently drawn last
  inView = [];
  columns = 1;

  constructor(parts, episodes, ask, onError) {
    Object.assign(this, { parts, episodes, ask, onError, box: parts.grid });
    this.box.addEventListener("scroll", () => this.draw());
    parts.gridCamera.addEventListener("input", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  rowAt(target) {
    return this.inView.find((tile) => tile.element.contains(target))?.row;
  }

  get tilesPerPage() {
    return this.columns * Math.max(Math.floor(this.box.clientHeight / this.tileHeight), 1);
  }

  scrollToCurrent() {
    const { box, episodes } = this;
    this.draw();
    const top = Math.floor(episodes.shown.indexOf(episodes.current) / this.columns) * this.tileHeight;
    box.scrollTop = clamp(box.scrollTop, top + this.tileHeight - box.clientHeight, top);
  }

  draw() {
    const { box } = this;
    const { shown, selected, current } = this.episodes;
    if (!box.clientHeight) return; // an episode is open
    const columns = (this.columns = Math.max(Math.floor(box.clientWidth / MIN_TILE_WIDTH), 1));
    const width = Math.floor(box.clientWidth / columns);
    const height = (this.tileHeight = Math.round((width / 2) * PICTURE_SHAPE) + TILE_TEXT_HEIGHT);
    const sheet = box.firstChild;
    sheet.style.height = `${Math.ceil(shown.length / columns) * height}px`;

    const first = Math.floor(box.scrollTop / height) * columns;
    const stop = Math.ceil((box.scrollTop + box.clientHeight) / height) * columns;
    const inView = shown.slice(first, stop).map((row) => this.tileOf(row));
    inView.forEach((tile, n) => {
      const left = (n % columns) * width;
      const top = Math.floor((first + n) / columns) * height;
      tile.element.style.cssText = `left:${left}px;top:${top}px;width:${width}px;height:${height}px`;
      tile.describe(selected.has(tile.row), tile.row === current);
    });
    const isSame = inView.length === this.inView.length && inView.every((tile, n) => tile === this.inView[n]);
    if (!isSame) sheet.replaceChildren(...inView.map((tile) => tile.element));
    this.inView = inView;
    this.load();
  }

  tileOf(row) {
    const tile = this.tiles.get(row) ?? new Tile(row);
    this.tiles.delete(row);
    this.tiles.set(row, tile);
    if (this.tiles.size > TILES_HELD) this.tiles.delete(this.tiles.keys().next().value);
    return tile;
  }

  /** One question at a time, so that fast scrolling leaves no queue of tiles that are gone. */
  async load() {
    if (this.loading) return;
    this.loading = true;
    try {
      while (this.box.clientHeight) {
        const camera = this.parts.gridCamera.value;
        const wanted = (tile) => `${tile.row.picturesVersion} ${camera}`;
        const tiles = this.inView.filter((tile) => tile.loaded !== wanted(tile));
        if (!tiles.length) break;
        const versions = tiles.map(wanted);
        const answer = await this.ask("tiles", { indices: tiles.map((tile) => tile.row.index), camera });
        const jpegs = [...answer.buffers];
        for (const [n, content] of answer.tiles.entries()) {
          await tiles[n].fill(content, jpegs.splice(0, content.stills.length));
          tiles[n].loaded = versions[n];
        }
        this.episodes.takeDetails(answer.details);
      }
    } catch (error) {
      this.onError(error);
    } finally {
      this.loading = false;
    }
  }
}
