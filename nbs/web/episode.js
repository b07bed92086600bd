const floatsIn = ({ buffer, byteOffset, byteLength }) =>
  new Float32Array(buffer.slice(byteOffset, byteOffset + byteLength));

/** The view of the current episode: its flags, its cameras and its timeline. */
class EpisodeView {
  episode = null; // the kernel's last answer

  constructor(screen) {
    const { parts, episodes, ask } = screen;
    Object.assign(this, { screen, parts, episodes });
    this.list = new EpisodeList(parts.list, episodes);
    this.player = new Player(parts, ask, (frame) => this.showPlace(frame), screen.onError);
    this.curves = new Curves(parts.timeline, () => this.reload());
    this.cameraTools = new CameraTools(parts, (how, values) => {
      if (!parts.mendsAll.checked) this.changeShown(how, values);
      else if (this.isLoaded) screen.change(how, values, episodes.shown);
      parts.mendsAll.checked = false;
    });
    this.timeline = new Timeline(parts.timeline, {
      onSeek: (frame) => this.goTo(Math.floor(frame)),
      onSelect: () => this.showSelection(),
      onMove: (how, old, [start, stop]) => this.changeShown(how, { old, start, stop }),
      onFlag: (text) => this.follow(this.episode.reasons.find((reason) => reason.flag === text)),
    });
    parts.speedForm.addEventListener("submit", () => this.changeSelection("speed", { speed: +parts.speed.value }));
    parts.taskForm.addEventListener("submit", ({ submitter }) => {
      const rows = submitter?.value === "shown" ? episodes.shown : [episodes.current];
      if (episodes.current) screen.change("task", { text: parts.task.value }, rows);
    });
    parts.method.addEventListener("change", () => (this.chooseMethod(), this.reload()));
    parts.ratio.addEventListener("input", () => (parts.ratioText.value = parts.ratio.value));
    parts.ratio.addEventListener("change", () => this.reload());
    parts.ratio.addEventListener("pointerup", () => screen.focus());
  }

  offerMethods(ratios) {
    this.ratios = ratios;
    this.parts.method.append(...Object.keys(ratios).map((name) => new Option(name)));
    this.chooseMethod();
  }

  chooseMethod() {
    const { method, ratio, ratioText, ratioLabel } = this.parts;
    ratioText.value = ratio.value = this.ratios[method.value] ?? 1;
    ratioLabel.hidden = this.ratios[method.value] === null;
  }

  /** Whether the timeline and the cameras are the current episode's, and not still the last one's. */
  get isLoaded() {
    return Boolean(this.episode) && this.episode.index === this.episodes.current?.index;
  }

  // Commands

  commands(event) {
    const { parts, episodes, screen } = this;
    const turn = (select) => (select.selectedIndex = (select.selectedIndex + 1) % select.length);
    const change = (how, values) => episodes.current && screen.change(how, values, [episodes.current]);
    return {
      accept: () => (change("review", { reviewed: true }), episodes.choose(episodes.neighbour(1))),
      tick: () => change("review", (row) => ({ reviewed: !row.reviewed })),
      drop: () => change("drop", (row) => ({ dropped: !row.dropped })),
      next: () => episodes.choose(episodes.neighbour(1)),
      previous: () => episodes.choose(episodes.neighbour(-1)),
      grid: () => screen.switchTo("triage"),
      escape: () => {
        if (this.timeline.selection) this.timeline.select(null);
        else if (this.curves.alone.length) this.curves.show([]);
        else screen.switchTo("triage");
      },
      mode: () => turn(parts.mode),
      rate: () => turn(parts.rate),
      task: () => parts.task.select(),
      ...(this.isLoaded ? this.commandsOnFrames(event) : {}),
    };
  }

  commandsOnFrames({ shiftKey }) {
    const { parts, player, timeline, curves } = this;
    const { frame, frames } = player;
    return {
      play: () => (this.autoplay = !player.playing, player.play()),
      back: () => this.goTo(frame - (shiftKey ? 10 : 1)),
      forward: () => this.goTo(frame + (shiftKey ? 10 : 1)),
      jump: () => {
        const marks = timeline.spans(".span:is(.flag, .cut, .move)").flatMap(rangeOf).sort((a, b) => a - b);
        player.seek(marks.find((mark) => frame < mark && mark < frames) ?? 0);
      },
      from: () => timeline.markStart(frame),
      to: () => timeline.markEnd(frame),
      cut: () => this.changeSelection("cut"),
      keep: () => {
        const cut = timeline.spanAt(frame, ".cut");
        if (!timeline.selection) timeline.select(cut ? rangeOf(cut) : this.stopAt(frame));
        this.changeSelection("keep");
      },
      startHere: () => this.changeShown("start_at", { frame }),
      endHere: () => this.changeShown("end_at", { frame }),
      speed: () => parts.speed.select(),
      alone: () => curves.step(shiftKey ? -1 : 1),
      allCurves: () => curves.show([]),
      cameras: () => (parts.cameraTools.hidden = !parts.cameraTools.hidden || !this.episode.cameras.length),
    };
  }

  goTo(frame) {
    this.player.play(false);
    this.player.seek(frame);
  }

  /** Show what a flag is about: its frame, where the player draws any box, and its curve. */
  follow(reason) {
    if (!reason) return;
    if (reason.frame !== null) this.goTo(reason.frame);
    if (reason.value) this.curves.show([reason.value], true);
    else if (this.curves.isFlags) this.curves.show([]);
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
    if (stop) this.changeShown(how, { start, stop, ...values });
    else this.screen.alert("Select a range of frames first: drag over the timeline, or press I and O.");
  }

  changeShown(how, values) {
    if (!this.isLoaded) return;
    this.timeline.select(null);
    this.screen.change(how, values, [this.episodes.current]);
  }

  // Showing

  showCurrent({ toTop }) {
    if (toTop) this.parts.list.scrollTop = 0;
    this.list.scrollToCurrent();
    if (!this.isLoaded) {
      this.player.play(false);
      this.curves.leaveEpisode();
    }
    // Also if it is loaded now, since an answer about another episode may still be on its way.
    this.screen.later(() => this.isLoaded || this.load());
  }

  reload() {
    this.screen.later(() => this.load());
  }

  async load() {
    const { parts, player, timeline, curves, episodes } = this;
    if (!episodes.current || this.screen.view !== this) return;
    const { index } = episodes.current;
    const asked = { index, method: parts.method.value, ratio: +parts.ratio.value, alone: curves.alone };
    const episode = await this.screen.ask("episode", asked);
    const isOther = index !== this.episode?.index;
    const [durations, values] = episode.buffers.map(floatsIn);
    this.episode = episode;
    if (isOther) timeline.select(null);
    // If the element with the focus were replaced, no key would reach the screen any more.
    if ([parts.timeline, parts.reasons].some((part) => part.contains(document.activeElement))) this.screen.focus();
    timeline.load(episode.timeline, episode.frames);
    curves.load(episode.curves, values);
    player.load(episode, durations);
    if (isOther && this.autoplay && this.screen.view === this) player.play(true);
    this.cameraTools.load(episode);
    parts.robotHeading.textContent = episode.robot.heading;
    parts.robotLines.textContent = episode.robot.lines;
    parts.ratio.disabled = !episode.heedsRatio;
    parts.allCurves.hidden = !asked.alone.length;
    parts.reasons.replaceChildren(...episode.reasons.map((reason) => this.lineOf(reason)));
    episodes.update(episode.rows);
    episodes.takeDetails(episode.details);
  }

  lineOf(reason) {
    const leads = reason.frame !== null || reason.value;
    const text = element("span", { className: leads ? "leads" : "", title: reason.remedy }, reason.text);
    text.addEventListener("click", () => this.follow(reason));
    if (!reason.fix) return element("li", {}, text);
    const button = element("button", {}, reason.fix);
    button.addEventListener("click", () => {
      this.screen.focus();
      this.changeShown("fix", { flag: reason.flag });
    });
    return element("li", {}, text, button);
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
    this.curves.showValues(frame);
  }

  showSelection() {
    const { selection } = this.timeline;
    this.parts.selected.textContent = selection
      ? `frames ${selection.join(":")}`
      : "Drag over the timeline to select, or drag a cut to move it.";
  }

  draw() {
    const { parts, episodes } = this;
    const row = episodes.current;
    this.list.draw();
    parts.title.textContent = row ? `Episode ${row.id}` : "No episode fits";
    parts.main.classList.toggle("is-empty", !row);
    parts.main.ariaBusy = String(!this.isLoaded);
    if (!row) return;
    parts.length.textContent = row.frames === null ? "" : `${lengthOf(row)} frames${row.reviewed ? ", reviewed" : ""}`;
    parts.drop.firstChild.textContent = row.dropped ? "Restore" : "Drop";
    // What a person is typing stays, unless another episode has been opened.
    const isTyping = document.activeElement === parts.task && parts.task.value !== this.task;
    if (row !== this.taskRow || (taskOf(row) !== this.task && !isTyping)) parts.task.value = taskOf(row);
    Object.assign(this, { taskRow: row, task: taskOf(row) });
    parts.setTasks.textContent = `Set for all ${counted(episodes.shown.length)} listed`;
    parts.mendsAllText.textContent = `in all ${counted(episodes.shown.length)} listed`;
    parts.setTasks.disabled = parts.mendsAll.disabled = episodes.isIncomplete;
  }
}
