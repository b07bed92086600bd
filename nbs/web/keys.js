// What can be done in each view: a name, its keys, and its line in the help.
const SHARED_COMMANDS = [
  ["search", ["/"], "Search"],
  ["undo", ["z"], "Undo; with Shift, redo"],
  ["redo", ["y"], "Redo"],
  ["help", ["?"], "These keys"],
];
const COMMANDS = {
  triage: [
    ["left", ["ArrowLeft", "k"], "The previous episode; with Shift, select"],
    ["right", ["ArrowRight", "j"], "The next episode; with Shift, select"],
    ["up", ["ArrowUp"], "A row up"],
    ["down", ["ArrowDown"], "A row down"],
    ["pageUp", ["PageUp"], "A page up"],
    ["pageDown", ["PageDown"], "A page down"],
    ["first", ["Home"], "The first episode"],
    ["last", ["End"], "The last episode"],
    ["toggle", [" "], "Select or unselect, as a click does"],
    ["selectAll", ["a"], "Select all that fit the search"],
    ["selectNone", ["Escape"], "Select nothing"],
    ["dropSelected", ["d"], "Drop"],
    ["keepSelected", ["c"], "Keep, and mark as reviewed"],
    ["relabel", ["t"], "Type the task"],
    ["open", ["Enter"], "Open the episode, as a double click does"],
    ["sort", ["s"], "Sort again"],
    ...SHARED_COMMANDS,
  ],
  episode: [
    ["accept", ["Enter"], "Mark as reviewed, and open the next"],
    ["tick", ["r"], "Reviewed or not"],
    ["next", ["ArrowDown", "j"], "The next episode"],
    ["previous", ["ArrowUp", "k"], "The previous episode"],
    ["grid", ["g"], "Back to the grid"],
    ["drop", ["d"], "Drop or restore"],
    ["play", [" "], "Play or pause"],
    ["mode", ["e"], "As recorded or as edited"],
    ["rate", ["f"], "Play faster"],
    ["back", ["ArrowLeft"], "A frame back; with Shift, ten"],
    ["forward", ["ArrowRight"], "A frame on; with Shift, ten"],
    ["jump", ["n"], "The next flag, cut or gripper move"],
    ["from", ["i"], "Select from here"],
    ["to", ["o"], "Select up to here"],
    ["escape", ["Escape"], "Select nothing, show all curves, or go back"],
    ["cut", ["x"], "Cut the selection"],
    ["keep", ["c", "Delete", "Backspace"], "Keep the selection, or undo the cut or stop here"],
    ["startHere", ["["], "Start the episode here"],
    ["endHere", ["]"], "End the episode here"],
    ["speed", ["s"], "Type the selection's speed"],
    ["task", ["t"], "Type the task"],
    ["alone", ["v"], "The next value alone; with Shift, the previous"],
    ["allCurves", ["a"], "All curves"],
    ["cameras", ["m"], "Exchange or shift a camera"],
    ...SHARED_COMMANDS,
  ],
};
const KEY_NAMES = { " ": "Space", ArrowDown: "↓", ArrowUp: "↑", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };
const KEYS_WITH_CONTROL = ["z", "a"]; // the others are the browser's
const SLIDER_KEYS = /^(Arrow|Page|Home|End)/;
const keyName = (key) => KEY_NAMES[key] ?? key[0].toUpperCase() + key.slice(1);

/** Whether the control that has the focus has its own use for a key. */
function takesKey(control, key) {
  if (control.matches("button, summary")) return key === "Enter" || key === " ";
  if (control.matches("[type=range]")) return SLIDER_KEYS.test(key);
  return control.matches("input, select");
}

/** The name of the command that a key press asks for in a view, if it asks for one. */
function commandOf(event, view) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // Ctrl with Alt is AltGr, with which some keyboards type brackets.
  const hasControl = event.metaKey || (event.ctrlKey && !event.altKey);
  if (takesKey(event.target, key) || (hasControl && !KEYS_WITH_CONTROL.includes(key))) return null;
  return COMMANDS[view].find(([, keys]) => keys.includes(key))?.[0];
}

function labelButtons(root) {
  for (const button of root.querySelectorAll("[data-does]")) {
    const [, keys] = Object.values(COMMANDS).flat().find(([name]) => name === button.dataset.does);
    button.append(element("kbd", {}, keyName(keys[0])));
  }
}

function helpLines(view) {
  return COMMANDS[view].map(([, keys, text]) => {
    const label = keys.slice(0, 2).map(keyName).join(", ");
    return element("div", {}, element("dt", {}, label), element("dd", {}, text));
  });
}
