// The fields belong to the browser. They are Gradio's, under "field-NAME", or any input with a name in a part.
const INPUTS = ":is([id^='field-'] :is(input, textarea), [data-part] [name]):not([type='file'], button)";
let writing = false;

wb.nameOf = (input) => input.matches?.(INPUTS) && (input.closest("[id^='field-']")?.id.slice(6) ?? input.name);

const inputs = () => [...document.querySelectorAll(INPUTS)];
const textOf = (input) => (input.type === "checkbox" ? (input.checked ? "on" : "") : input.value);

// Gradio builds a tab or an accordion only once it is opened, so some fields have no input yet.
wb.values = () => {
  const values = Object.fromEntries(Object.entries(wb.fields).map(([name, field]) => [name, field.initial]));
  for (const input of inputs()) {
    if (input.type !== "radio" || input.checked) values[wb.nameOf(input)] = textOf(input);
  }
  const shown = new Set(inputs().map(wb.nameOf));
  for (const [name, text] of Object.entries(wb.kept.typed)) if (!shown.has(name)) values[name] = text;
  return values;
};
wb.value = (name) => wb.values()[name] ?? "";

function write(input, text) {
  writing = true;
  if (input.type === "radio") {
    if (input.value === text && !input.checked) input.click();
  } else if (input.type === "checkbox") {
    input.checked = Boolean(text);
  } else if (input.value !== text && (!input.options || [...input.options].some((one) => one.value === text))) {
    input.value = text;
    input.dispatchEvent(new Event("input", { bubbles: true }));
  }
  writing = false;
}

wb.set = (name, text) => {
  wb.kept.typed[name] = text;
  wb.save();
  for (const input of inputs()) if (wb.nameOf(input) === name) write(input, text);
};

// Gradio sets an input back to its first value a moment after it has built it, and no event tells of that.
function watch(input) {
  const property = input.type === "radio" ? "checked" : "value";
  if (Object.hasOwn(input, property)) return;
  const { get, set } = Object.getOwnPropertyDescriptor(Object.getPrototypeOf(input), property);
  Object.defineProperty(input, property, {
    get,
    set(value) {
      set.call(input, value);
      if (!writing) queueMicrotask(wb.restoreFields);
    },
  });
}

// Give each input what was last typed in its field.
wb.restoreFields = () => {
  for (const input of inputs()) {
    const name = wb.nameOf(input);
    if (name in wb.fields) watch(input);
    if (name in wb.kept.typed) write(input, wb.kept.typed[name]);
  }
};

document.addEventListener("input", ({ target }) => {
  const name = !writing && wb.nameOf(target);
  if (!name) return;
  wb.kept.typed[name] = textOf(target);
  wb.save();
}, true);

document.addEventListener("change", ({ target }) => {
  const name = !writing && wb.nameOf(target);
  const action = name && (target.dataset.change ?? wb.fields[name]?.change);
  if (action) wb.send(action, { ...target.dataset });
}, true);
