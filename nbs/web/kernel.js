// The scripts of this folder are joined into one module, which starts with this one.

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
  const receive = ({ id, answer, error }, buffers) => {
    const promise = waiting.get(id);
    waiting.delete(id);
    if (error) promise?.reject(new Error(error));
    else promise?.resolve({ ...answer, buffers });
  };
  const opened = model.widget_manager.get_model(model.get("channel_id")).then((channel) => {
    channel.on("msg:custom", receive);
    return channel;
  });
  return (question, values = {}) =>
    new Promise((resolve, reject) => {
      const id = `${view}-${asked++}`;
      waiting.set(id, { resolve, reject });
      opened.then((channel) => channel.send({ id, question, values })).catch(reject);
    });
}
