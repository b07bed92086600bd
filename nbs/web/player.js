const BATCH = 16; // frames per request; the kernel answers nothing else meanwhile
const BATCHES_AHEAD = 100;
const BATCHES_HELD = 250;
const FPS_IF_UNKNOWN = 15; // only for playing; the screen says so, and shows no seconds

/** Plays one episode. A frame is shown once every camera has it, so they are always in step. */
class Player {
  position = 0; // in recorded frames, with the part of a step that has passed
  playing = false;
  video = null;

  constructor(parts, ask, onFrame, onError) {
    Object.assign(this, { parts, ask, onFrame, onError });
  }

  get frame() {
    return Math.floor(this.position);
  }

  /** Show an episode. The open one keeps its place, and its pictures unless a camera was edited. */
  load({ index, frames, fps, cameras, noVideo, boxes, picturesVersion }, durations) {
    Object.assign(this, { frames, fps, durations });
    if (this.video?.index !== index) this.position = 0;
    if (this.video?.index !== index || this.video.picturesVersion !== picturesVersion) {
      const pictures = cameras.map(() => new Picture());
      const figures = pictures.map((picture) => picture.figure);
      this.parts.cameras.replaceChildren(...(noVideo ? [element("p", {}, noVideo)] : figures));
      delete this.parts.cameras.dataset.frame;
      this.video = { index, picturesVersion, cameras, boxes, pictures, batches: new Map(), painted: null };
    }
    this.seek(this.position);
  }

  seek(position) {
    this.position = clamp(position, 0, Math.max(this.frames - 0.001, 0));
    this.onFrame(this.frame);
    this.paint();
    this.fetch().catch(this.onError);
  }

  play(playing = !this.playing) {
    const wasPlaying = this.playing;
    this.playing = playing;
    this.parts.play.firstChild.textContent = playing ? "Pause" : "Play";
    if (!playing || wasPlaying) return;
    if (this.frame >= this.frames - 1) this.seek(0);
    let before = performance.now();
    const run = (this.run = (now) => {
      if (!this.playing || this.run !== run) return;
      // After a stall or in a hidden tab, go on from where the picture is.
      this.advance(clamp(now - before, 0, 100) / 1000);
      before = now;
      requestAnimationFrame(run);
    });
    requestAnimationFrame(run);
  }

  /** How long a recorded step lasts in the chosen way of playing. */
  duration(frame) {
    return this.parts.mode.value === "as edited" ? this.durations[frame] : 1;
  }

  advance(seconds) {
    let left = seconds * (this.fps ?? FPS_IF_UNKNOWN) * this.parts.rate.value;
    let position = this.position;
    while (position < this.frames) {
      const frame = Math.floor(position);
      const rest = (frame + 1 - position) * this.duration(frame);
      if (rest > left) {
        position += left / this.duration(frame);
        break;
      }
      left -= rest;
      position = frame + 1;
    }
    if (this.duration(this.frame) && !this.has(this.frame)) return; // wait for its pictures
    this.seek(position);
    if (position >= this.frames) this.play(false);
  }

  has(frame) {
    return !this.video.cameras.length || this.video.batches.has(Math.floor(frame / BATCH));
  }

  /** The first batch from the cursor on that is missing, and will be played. */
  wanted() {
    if (!this.parts.cameras.clientHeight) return; // the grid is shown, and needs the kernel
    const here = Math.floor(this.frame / BATCH);
    const last = Math.min(here + BATCHES_AHEAD, Math.ceil(this.frames / BATCH) - 1);
    for (let batch = here; batch <= last; batch++) {
      const start = batch * BATCH;
      const plays = this.durations.subarray(start, start + BATCH).some((_, n) => this.duration(start + n));
      if (!this.has(start) && (plays || batch === here)) return batch;
    }
  }

  async fetch() {
    if (this.fetching) return;
    this.fetching = true;
    try {
      for (let batch; (batch = this.wanted()) !== undefined; ) {
        const video = this.video;
        const answer = await this.ask("pictures", { index: video.index, start: batch * BATCH, count: BATCH });
        video.batches.set(batch, answer);
        if (video.batches.size > BATCHES_HELD) video.batches.delete(video.batches.keys().next().value);
        this.paint();
      }
    } finally {
      this.fetching = false;
    }
  }

  async paint() {
    const { video, frame } = this;
    const batch = video.batches.get(Math.floor(frame / BATCH));
    if (this.painting || !batch || video.painted === frame) return;
    this.painting = true;
    const first = (frame % BATCH) * video.cameras.length;
    const jpegs = batch.buffers.slice(first, first + video.cameras.length);
    (await Promise.all(jpegs.map(decodeJpeg))).forEach((bitmap, n) => {
      const camera = video.cameras[n];
      const here = video.boxes.filter((box) => box.camera === camera && box.frame === frame);
      video.pictures[n].show(bitmap, bitmap ? camera : batch.errors[n], here.map((box) => box.edges));
    });
    video.painted = frame;
    if (video === this.video) this.parts.cameras.dataset.frame = frame; // else another has been loaded
    this.painting = false;
    this.paint(); // the cursor may have moved on
  }
}
