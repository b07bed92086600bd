// The scripts of this folder are joined into one module: kernel, list, player, timeline, screen.

/** A new element. Text goes in as text, never as markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const counted = (number) => number.toLocaleString("en");

/** `ask(question, values)` calls a method of the kernel's `Session`, and gives its answer. */
function connect(model) {
  const waiting = new Map();
  const view = Math.random().toString(36).slice(2); // a notebook can show one widget twice
  let asked = 0;
  model.on("msg:custom", ({ id, answer, error }, buffers) => {
    const promise = waiting.get(id);
    waiting.delete(id);
    if (error) promise?.reject(new Error(error));
    else promise?.resolve({ ...answer, buffers });
  });
  return (question, values = {}) =>
    new Promise((resolve, reject) => {
      const id = `${view}-${asked++}`;
      waiting.set(id, { resolve, reject });
      model.send({ id, question, values });
    });
}
