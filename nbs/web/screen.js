const PATIENCE_MS = 10_000;
const SILENCE =
  "The kernel does not answer yet. If `retime review` has stopped, start it again and open the new " +
  "address that it prints. In a notebook, wait for the running cell, or run this one again.";

/** Holds the two views, passes commands to the one that is shown, and saves changes. */
class Screen {
  queue = Promise.resolve();
  unsaved = 0;
  onError = (error) => this.alert(error.message);

  constructor(root, ask) {
    const named = [...root.querySelectorAll("[data-is]")].map((part) => [part.dataset.is, part]);
    Object.assign(this, { root, ask, parts: Object.fromEntries(named) });
    this.episodes = new Episodes(this.parts, ask, {
      onChange: () => this.draw(),
      onMove: (how) => (this.view.showCurrent(how), this.draw()),
      onError: this.onError,
    });
    this.views = { triage: new TriageView(this), episode: new EpisodeView(this) };
    this.switchTo("triage");
    this.listen();
  }

  async start() {
    const { parts, episodes } = this;
    const about = await this.patiently(this.ask("about"));
    const { rows } = await this.patiently(this.ask("rows"));
    this.about = about;
    for (const key of ["name", "note", "command", "config"]) parts[key].textContent = about[key];
    parts.next.hidden = !about.file;
    parts.gridCamera.append(...about.cameras.map((name) => new Option(name, name)));
    parts.gridCamera.hidden = about.cameras.length < 2;
    parts.notes.hidden = !about.notes.length;
    parts.notesHeading.textContent = `On the dataset as a whole (${about.notes.length})`;
    parts.noteLines.append(...about.notes.map((note) => element("li", {}, note)));
    this.views.episode.offerMethods(about.ratios);
    episodes.readsAll = about.readsAll;
    episodes.update(rows);
    episodes.arrange();
  }

  listen() {
    const { root } = this;
    labelButtons(root);
    root.addEventListener("click", (event) => {
      const button = event.target.closest("[data-does]");
      // A button or a heading that kept the focus would be pressed again by Enter.
      if (button || (event.detail && event.target.closest("summary"))) this.focus();
      if (button) this.run(button.dataset.does, event);
    });
    root.addEventListener("keydown", (event) => this.press(event));
    root.addEventListener("submit", (event) => (event.preventDefault(), this.focus()));
    root.addEventListener("change", ({ target }) => target.matches("select, [type=checkbox]") && this.focus());
  }

  focus() {
    this.root.focus({ preventScroll: true });
  }

  press(event) {
    event.stopPropagation(); // JupyterLab has its own use for most keys
    const name = commandOf(event, this.root.dataset.view);
    if (name) {
      event.preventDefault();
      this.run(name, event);
    } else if (event.key === "Escape" || (event.key === "Enter" && event.target === this.parts.search)) {
      this.focus();
    }
  }

  run(name, event) {
    if (!this.about) return;
    const { parts } = this;
    if (parts.alert.textContent !== SILENCE) this.alert("");
    const commands = {
      search: () => parts.search.select(),
      undo: () => this.save(event.shiftKey ? "redo" : "undo"),
      redo: () => this.save("redo"),
      help: () => (parts.keys.hidden = !parts.keys.hidden),
      ...this.view.commands(event),
    };
    commands[name]?.();
  }

  switchTo(name) {
    const { episode } = this.views;
    this.view = this.views[name];
    this.root.dataset.view = name;
    this.parts.keys.replaceChildren(...helpLines(name));
    episode.player.play(false);
    episode.episode = null; // the grid may have changed it
    this.view.showCurrent({ toTop: false });
    this.draw();
  }

  // Talking to the kernel

  /** Changes and redrawing take turns, in the order of the keys, however fast those come. */
  later(work) {
    return (this.queue = this.queue.then(() => this.patiently(work())).catch(this.onError));
  }

  /** Wait for the kernel, and say so if that takes long. */
  async patiently(answer) {
    const timer = setTimeout(() => this.alert(SILENCE), PATIENCE_MS);
    try {
      return await answer;
    } finally {
      clearTimeout(timer);
      if (this.parts.alert.textContent === SILENCE) this.alert("");
    }
  }

  /** `values` may be a function of the first row, for what depends on the changes before this one. */
  change(how, values, rows) {
    return this.save("change", () => ({
      how,
      values: values instanceof Function ? values(rows[0]) : values,
      versions: rows.map((row) => [row.index, row.version]),
    }));
  }

  /** Gives whether the change, the undo or the redo was saved. */
  save(question, values = () => ({})) {
    const { episodes } = this;
    this.unsaved++;
    this.draw();
    return this.later(async () => {
      const failed = (error) => ({ rows: [], refusal: error.message });
      const { rows, refusal } = await this.ask(question, values()).catch(failed);
      this.unsaved--;
      this.alert(refusal);
      this.hasFailed = Boolean(refusal) && question === "change";
      episodes.update(rows);
      if (question !== "change" && rows.length === 1) episodes.choose(episodes.rows[rows[0].index]);
      await this.views.episode.load();
      return !refusal;
    });
  }

  // Showing

  draw() {
    const { parts, episodes, about } = this;
    if (!about) return;
    parts.totals.textContent = episodes.describeTotals();
    parts.count.textContent = episodes.describeCount();
    const saved = this.hasFailed ? "The last change was not saved" : `Saved in ${about.file}`;
    parts.saved.textContent = !about.file ? "Read-only" : this.unsaved ? "Saving…" : saved;
    this.view.draw();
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
    screen.start().catch(screen.onError);
    if (document.body.dataset.voila) setTimeout(() => screen.focus());
    const confirmLeaving = (event) => {
      if (!screen.unsaved) return;
      event.preventDefault();
      event.stopImmediatePropagation(); // Voilà would end the kernel, even if the person then stays
    };
    window.addEventListener("beforeunload", confirmLeaving, true);
    return () => {
      screen.views.episode.player.play(false);
      window.removeEventListener("beforeunload", confirmLeaving, true);
    };
  },
};
