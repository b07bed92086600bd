/** The controls that exchange two of an episode's cameras, or shift one against the rows. */
class CameraTools {
  shifts = {};

  constructor(parts, change) {
    this.parts = parts;
    const { camera, otherCamera, late } = parts;
    camera.addEventListener("input", () => this.showCamera());
    parts.shiftForm.addEventListener("submit", () => change("shift", { camera: camera.value, late: +late.value }));
    parts.exchangeForm.addEventListener("submit", () => {
      change("exchange", { camera: camera.value, other: otherCamera.value });
    });
  }

  load({ cameraNames: cameras, shifts }) {
    const { parts } = this;
    this.shifts = shifts;
    parts.cameraToggle.hidden = !cameras.length;
    parts.exchangeForm.hidden = cameras.length < 2;
    if (!cameras.length) parts.cameraTools.hidden = true;
    this.offer(parts.camera, cameras);
    this.showCamera();
  }

  showCamera() {
    const { camera, otherCamera, late } = this.parts;
    const names = [...camera.options].map((option) => option.value);
    this.offer(otherCamera, names.filter((name) => name !== camera.value));
    late.value = this.shifts[camera.value] ?? 0;
  }

  offer(select, names) {
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
}
