// What can be done: a name, its keys, and its line in the help.
const COMMANDS = [
  ["accept", ["Enter"], "Mark as reviewed, and open the next"],
  ["tick", ["r"], "Reviewed or not"],
  ["next", ["ArrowDown", "j"], "The next episode"],
  ["previous", ["ArrowUp", "k"], "The previous episode"],
  ["drop", ["d"], "Drop or restore"],
  ["play", [" "], "Play or pause"],
  ["mode", ["e"], "As recorded or as edited"],
  ["rate", ["f"], "Play faster"],
  ["back", ["ArrowLeft"], "A frame back; with Shift, ten"],
  ["forward", ["ArrowRight"], "A frame on; with Shift, ten"],
  ["jump", ["n"], "The next flag, cut or gripper move"],
  ["from", ["i"], "Select from here"],
  ["to", ["o"], "Select up to here"],
  ["unselect", ["Escape"], "Select nothing"],
  ["cut", ["x"], "Cut the selection"],
  ["keep", ["c", "Delete", "Backspace"], "Keep the selection, or undo the cut or stop here"],
  ["startHere", ["["], "Start the episode here"],
  ["endHere", ["]"], "End the episode here"],
  ["speed", ["s"], "Type the selection's speed"],
  ["task", ["t"], "Type the task"],
  ["search", ["/"], "Search"],
  ["undo", ["z"], "Undo; with Shift, redo"],
  ["redo", ["y"], "Redo"],
  ["help", ["?"], "These keys"],
];
const KEY_NAMES = { " ": "Space", ArrowDown: "↓", ArrowUp: "↑", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };
const keyName = (key) => KEY_NAMES[key] ?? key[0].toUpperCase() + key.slice(1);
const PATIENCE_MS = 10_000;

class Screen {
  queue = Promise.resolve();
  unsaved = 0;

  constructor(root, ask) {
    const named = [...root.querySelectorAll("[data-is]")].map((part) => [part.dataset.is, part]);
    const parts = Object.fromEntries(named);
    const alert = (error) => this.alert(error.message);
    Object.assign(this, { root, ask, parts });
    this.list = new EpisodeList(parts, (row) => this.open(row), () => this.showControls());
    this.player = new Player(parts, ask, (frame) => this.showPlace(frame), alert);
    this.timeline = new Timeline(parts.timeline, {
      onSeek: (frame) => (this.player.play(false), this.player.seek(Math.floor(frame))),
      onSelect: () => this.showControls(),
      onMove: (how, old, [start, stop]) => this.change(how, { old, start, stop }),
    });
    this.listen();
  }

  // Starting

  async start() {
    const { parts } = this;
    this.about = await this.ask("about");
    for (const key of ["name", "note", "command", "config"]) parts[key].textContent = this.about[key];
    parts.next.hidden = !this.about.file;
    parts.method.append(...Object.keys(this.about.ratios).map((name) => new Option(name)));
    this.chooseMethod();
    this.list.update((await this.ask("rows")).rows);
    this.list.arrange();
    this.open(this.list.rows.find((row) => !row.reviewed) ?? this.list.rows[0]);
    // A task may lie in its episode's own file, so the tasks come a few at a time.
    for (let start = 0; start < this.list.rows.length; ) {
      const { tasks } = await this.ask("tasks", { start });
      this.list.update(tasks.map((recordedTask) => ({ index: start++, recordedTask })));
    }
    this.hasTasks = true;
    this.list.arrange();
  }

  listen() {
    const { root, parts } = this;
    for (const [name, keys, text] of COMMANDS) {
      const button = root.querySelector(`[data-does="${name}"]`);
      button?.append(element("kbd", {}, keyName(keys[0])));
      button?.addEventListener("click", (event) => {
        root.focus({ preventScroll: true }); // else Enter would press the button again
        this.run(name, event);
      });
      const label = keys.slice(0, 2).map(keyName).join(", ");
      parts.keys.append(element("div", {}, element("dt", {}, label), element("dd", {}, text)));
    }
    root.addEventListener("keydown", (event) => this.press(event));
    root.addEventListener("submit", (event) => event.preventDefault());
    for (const kind of ["submit", "change"]) {
      root.addEventListener(kind, ({ target }) => {
        if (target.matches("form, select")) root.focus({ preventScroll: true });
      });
    }
    parts.reasons.addEventListener("click", ({ target }) => {
      if (target.dataset.frame) this.player.seek(+target.dataset.frame);
    });
    parts.speedForm.addEventListener("submit", () => this.changeSelection("speed", { speed: +parts.speed.value }));
    parts.taskForm.addEventListener("submit", ({ submitter }) => {
      const rows = submitter?.value === "shown" ? this.list.shown : [this.list.current];
      this.change("task", { text: parts.task.value }, rows);
    });
    parts.method.addEventListener("change", () => this.chooseMethod());
    parts.ratio.addEventListener("input", () => (parts.ratioText.value = parts.ratio.value));
    parts.ratio.addEventListener("change", () => this.later(() => this.show()));
  }

  press(event) {
    event.stopPropagation(); // JupyterLab has its own use for most keys
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (event.target.matches("input, select, button, summary") && event.target !== this.root) {
      if (key === "Escape" || (key === "Enter" && event.target === this.parts.search)) {
        this.root.focus({ preventScroll: true });
      }
      if (!event.target.matches("button, summary") || key === "Enter" || key === " ") return;
    }
    // Ctrl with Alt is AltGr, with which some keyboards type brackets.
    if ((event.metaKey || (event.ctrlKey && !event.altKey)) && key !== "z") return;
    const [name] = COMMANDS.find(([, keys]) => keys.includes(key)) ?? [];
    if (!name) return;
    event.preventDefault();
    this.run(name, event);
  }

  // Commands

  run(name, { shiftKey }) {
    if (!this.episode) return;
    const { parts, player, timeline, list } = this;
    const { frame, frames } = player;
    const turn = (select) => (select.selectedIndex = (select.selectedIndex + 1) % select.length);
    const step = (by) => (player.play(false), player.seek(frame + by * (shiftKey ? 10 : 1)));
    const commands = {
      accept: () => (this.change("review", { reviewed: true }), this.open(list.neighbour(1))),
      tick: () => this.change("review", (row) => ({ reviewed: !row.reviewed })),
      next: () => this.open(list.neighbour(1)),
      previous: () => this.open(list.neighbour(-1)),
      drop: () => this.change("drop", (row) => ({ dropped: !row.dropped })),
      play: () => (this.autoplay = !player.playing, player.play()),
      mode: () => turn(parts.mode),
      rate: () => turn(parts.rate),
      back: () => step(-1),
      forward: () => step(1),
      jump: () => {
        const marks = timeline.spans(".flag, .cut, .move").flatMap(rangeOf).sort((a, b) => a - b);
        player.seek(marks.find((mark) => frame < mark && mark < frames) ?? 0);
      },
      from: () => timeline.select([frame, Math.max(timeline.selection?.[1] ?? 0, frame + 1)]),
      to: () => timeline.select([Math.min(timeline.selection?.[0] ?? 0, frame), frame + 1]),
      unselect: () => timeline.select(null),
      cut: () => this.changeSelection("cut"),
      keep: () => {
        const cut = timeline.spanAt(frame, ".cut");
        if (!timeline.selection) timeline.select(cut ? rangeOf(cut) : this.stopAt(frame));
        this.changeSelection("keep");
      },
      startHere: () => this.change("start_at", { frame }, [list.rows[this.episode.index]]),
      endHere: () => this.change("end_at", { frame }, [list.rows[this.episode.index]]),
      speed: () => parts.speed.select(),
      task: () => parts.task.select(),
      search: () => parts.search.select(),
      undo: () => this.save(shiftKey ? "redo" : "undo", () => ({}), true),
      redo: () => this.save("redo", () => ({}), true),
      help: () => (parts.keys.hidden = !parts.keys.hidden),
    };
    commands[name]();
  }

  /** A short stop has no element in the timeline. Its frames take no time, and lie in no cut. */
  isStop(frame) {
    return this.player.durations[frame] === 0 && !this.timeline.spanAt(frame, ".cut");
  }

  stopAt(frame) {
    if (!this.isStop(frame)) return null;
    let [start, stop] = [frame, frame + 1];
    while (this.isStop(start - 1)) start--;
    while (this.isStop(stop)) stop++;
    return [start, stop];
  }

  changeSelection(how, values = {}) {
    const [start, stop] = this.timeline.selection ?? [];
    if (stop) this.change(how, { start, stop, ...values }, [this.list.rows[this.episode.index]]);
    else this.alert("Select a range of frames first: drag over the timeline, or press I and O.");
  }

  /** `values` may be a function of the row, for what depends on the changes before this one. */
  change(how, values, rows = [this.list.current]) {
    this.timeline.select(null);
    this.save("change", () => ({
      how,
      values: values instanceof Function ? values(rows[0]) : values,
      versions: rows.map((row) => [row.index, row.version]),
    }));
  }

  // Talking to the kernel

  /** Changes and redrawing take turns, in the order of the keys, however fast those come. */
  later(work) {
    this.queue = this.queue.then(work).catch((error) => this.alert(error.message));
  }

  save(question, values, goThere = false) {
    this.unsaved++;
    this.showControls();
    this.later(async () => {
      const silence = "Not saved yet: the kernel does not answer. If it has stopped, start it and reload.";
      const timer = setTimeout(() => this.alert(silence), PATIENCE_MS);
      const failed = (error) => ({ rows: [], refusal: error.message });
      const { rows, refusal } = await this.ask(question, values()).catch(failed);
      clearTimeout(timer);
      this.unsaved--;
      this.alert(refusal);
      this.hasFailed = Boolean(refusal) && question === "change";
      this.list.update(rows);
      this.showControls();
      if (goThere && rows.length === 1) this.list.choose(this.list.rows[rows[0].index]);
      await this.show();
    });
  }

  open(row) {
    if (!row) return;
    this.list.choose(row);
    this.later(() => row === this.list.current && this.episode?.index !== row.index && this.show());
  }

  chooseMethod() {
    const { method, ratio, ratioText, ratioLabel } = this.parts;
    ratioText.value = ratio.value = this.about.ratios[method.value] ?? 1;
    ratioLabel.hidden = this.about.ratios[method.value] === null;
    if (this.episode) this.later(() => this.show());
  }

  // Showing

  async show() {
    const { parts, player, timeline, list } = this;
    const row = list.current;
    const asked = { index: row.index, method: parts.method.value, ratio: +parts.ratio.value };
    const episode = await this.ask("episode", asked);
    const isOther = episode.index !== this.episode?.index;
    this.episode = episode;
    list.update(episode.rows);
    row.after ??= episode.frames; // some formats declare no lengths
    row.frames ??= episode.frames;
    if (isOther) timeline.select(null);
    timeline.load(episode.timeline, episode.frames);
    const [{ buffer, byteOffset, byteLength }] = episode.buffers;
    player.load(episode, new Float32Array(buffer.slice(byteOffset, byteOffset + byteLength)));
    if (isOther && this.autoplay) player.play(true);
    parts.title.textContent = `Episode ${row.id}`;
    parts.length.textContent = `${lengthOf(row)} frames${row.reviewed ? ", reviewed" : ""}`;
    parts.drop.firstChild.textContent = row.dropped ? "Restore" : "Drop";
    if (isOther || document.activeElement !== parts.task) parts.task.value = taskOf(row);
    parts.robotHeading.textContent = episode.robot.heading;
    parts.robotLines.textContent = episode.robot.lines;
    parts.ratio.disabled = !episode.heedsRatio;
    parts.reasons.replaceChildren(
      ...episode.reasons.map(([text, frame]) => {
        const line = element("li", {}, text);
        if (frame !== null) line.dataset.frame = frame;
        return line;
      }),
    );
    this.showControls();
  }

  showPlace(frame) {
    const { durations, fps, frames } = this.player;
    const pace = durations[frame] && durations[frame] !== 1 ? `, ${+(1 / durations[frame]).toFixed(1)}× as fast` : "";
    const isStop = this.isStop(frame);
    const span = this.timeline.spanAt(frame, durations[frame] ? ".spared" : ".cut");
    const reason = isStop ? "short stop" : span?.dataset.text;
    const fate = (durations[frame] === 0 ? ", cut" : pace) + (reason ? ` (${reason})` : "");
    const time = fps ? `${(frame / fps).toFixed(1)} s` : `rate unknown, played at ${FPS_IF_UNKNOWN} a second`;
    this.parts.place.textContent = frames ? `frame ${frame}, ${time}${fate}` : "";
    // Dimming the picture at every short stop would make it flash.
    this.parts.cameras.classList.toggle("is-cut", durations[frame] === 0 && !isStop);
    this.timeline.showCursor(frame);
  }

  showControls() {
    const { parts, list, about, timeline } = this;
    const sum = (key) => list.rows.reduce((total, row) => total + row[key], 0);
    const shorter = sum("frames") ? `, ${Math.round(100 * (1 - sum("after") / sum("frames")))}% shorter` : "";
    parts.totals.textContent =
      `${counted(sum("reviewed"))} of ${counted(list.rows.length)} reviewed, ${counted(sum("dropped"))} dropped${shorter}`;
    const saved = this.hasFailed ? "The last change was not saved" : `Saved in ${about.file}`;
    parts.saved.textContent = !about.file ? "Read-only" : this.unsaved ? "Saving…" : saved;
    parts.selected.textContent = timeline.selection
      ? `frames ${timeline.selection.join(":")}`
      : "Drag over the timeline to select, or drag a cut to move it.";
    parts.setTasks.textContent = `Set for all ${counted(list.shown.length)} listed`;
    parts.setTasks.disabled = !list.shown.length || (!this.hasTasks && parts.search.value !== "");
  }

  alert(text) {
    this.parts.alert.hidden = !text;
    this.parts.alert.textContent = text ?? "";
  }
}

export default {
  render({ model, el }) {
    const root = element("div", { className: "retime screen mathjax_ignore", tabIndex: 0 });
    root.dataset.lmSuppressShortcuts = "true";
    root.innerHTML = model.get("layout_html");
    el.append(root);
    const screen = new Screen(root, connect(model));
    screen.start().catch((error) => screen.alert(error.message));
    if (document.body.dataset.voila) setTimeout(() => root.focus({ preventScroll: true }));
    const confirmLeaving = (event) => screen.unsaved && event.preventDefault();
    window.addEventListener("beforeunload", confirmLeaving);
    return () => {
      screen.player.play(false);
      window.removeEventListener("beforeunload", confirmLeaving);
    };
  },
};
