// The explorer's view. Hovering draws from maps that are already here. Text is only ever set as text.
// Python puts viz/region.js, which defines <wb-region>, before this file.

const SPECIAL = /^<\|?\w+\|?>$/;
const CANVAS_SIDE = 720;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const bytes = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const numbered = (count) => Array.from({ length: count }, (_, index) => String(index));

function canvasOf(width, height, className = "") {
  return Object.assign(element("canvas", className), { width, height });
}

// The levels are smoothed before they are coloured, as in viz/heat.py.
function drawHeat(pen, levels, [rows, cols], [across, down], ramp) {
  const { width, height } = pen.canvas;
  const cells = new ImageData(cols, rows);
  levels.forEach((level, cell) => cells.data.set([level, 0, 0, 255], 4 * cell));
  const small = canvasOf(cols, rows);
  small.getContext("2d").putImageData(cells, 0, 0);
  const layer = canvasOf(width, height).getContext("2d", { willReadFrequently: true });
  layer.imageSmoothingQuality = "high";
  layer.drawImage(small, 0, 0, width * across, height * down);
  const image = layer.getImageData(0, 0, width, height);
  const colours = new Uint32Array(ramp.slice().buffer);
  const pixels = new Uint32Array(image.data.buffer);
  for (let index = 0; index < pixels.length; index++) pixels[index] = colours[image.data[4 * index]];
  layer.putImageData(image, 0, 0);
  pen.drawImage(layer.canvas, 0, 0);
}

function drawBoxes(pen, boxes, zoom) {
  for (const [colour, lineWidth] of [["#1c2026", 4.5], ["#fff", 2]]) {
    Object.assign(pen, { strokeStyle: colour, lineWidth });
    for (const [x1, y1, x2, y2] of boxes) pen.strokeRect(x1 * zoom, y1 * zoom, (x2 - x1) * zoom, (y2 - y1) * zoom);
  }
}

// The sizes are those of viz/heat.py.
function drawCrosses(pen, cells, [cellWidth, cellHeight]) {
  const arm = Math.max(2, Math.min(cellWidth / 4, cellHeight / 4, CANVAS_SIDE / 60));
  pen.beginPath();
  for (const [row, col] of cells) {
    const [x, y] = [(col + 0.5) * cellWidth, (row + 0.5) * cellHeight];
    for (const rise of [arm, -arm]) {
      pen.moveTo(x - arm, y - rise);
      pen.lineTo(x + arm, y + rise);
    }
  }
  for (const [strokeStyle, lineWidth] of [["#1c2026", 0.8 * arm], ["#fff", 0.4 * arm]]) {
    Object.assign(pen, { strokeStyle, lineWidth, lineCap: "round" }).stroke();
  }
}

// JupyterLab reads a bare key as a command on cells: arrows choose another, and "1" makes this one a heading.
function keepKeyFromNotebook(event) {
  const runsCell = event.shiftKey && event.key === "Enter";
  if (!(event.ctrlKey || event.metaKey || event.altKey || runsCell)) event.stopPropagation();
}

// The dragged region, the buttons that edit it, and the answers that come back.
function probeParts(model, canvas) {
  const picker = element("wb-region", "", canvas);
  const note = element("span", "wbx-muted");
  const alert = element("div", "wbx-error");
  alert.setAttribute("role", "alert");
  const cards = element("div", "wbx-outcomes");
  let pressed = false; // until the kernel says that it has finished
  let pictures = [];
  const buttons = Object.entries({ cover: "Cover", hide: "Hide from attention" }).map(([how, label]) => {
    const button = element("button", "", label);
    button.onclick = () => {
      if (button.ariaDisabled === "true") return;
      pressed = true;
      model.send({ how, media: model.get("media"), region: picker.value });
      draw();
    };
    return button;
  });

  function draw() {
    const [outcomes, region] = [model.get("_outcomes"), model.get("region")];
    const busy = pressed || Boolean(outcomes.running);
    const stale = outcomes.cards && String([outcomes.media, outcomes.region]) !== String([model.get("media"), region]);
    // A button that is really disabled would hand the focus, and so the next key, to the notebook.
    for (const button of buttons) button.ariaDisabled = String(busy || !region);
    const chosen = region ? `Region ${region.map(Math.round).join(", ")}` : "Drag a region on the picture.";
    note.textContent = busy ? "Asking again. Interrupt the kernel to stop." : chosen;
    alert.textContent = (!busy && outcomes.error) || "";
    const muted = (text) => element("div", "wbx-muted", text);
    const card = ({ title, text, facts }, index) => {
      const answer = Object.assign(element("div", "wbx-said", text.trimStart()), { dir: "auto" });
      return element("div", "wbx-outcome", element("b", "", title), pictures[index] ?? "", answer, ...facts.map(muted));
    };
    cards.replaceChildren(...(outcomes.cards ?? []).map(card));
    if (outcomes.noControl) cards.append(element("div", "wbx-outcome", element("b", "", "Control"), muted(outcomes.noControl)));
    if (stale && !busy) cards.prepend(element("div", "wbx-stale wbx-muted", "These answers are for an earlier region."));
    cards.ariaBusy = String(busy);
  }

  function loadPictures() {
    for (const picture of pictures) URL.revokeObjectURL(picture.src);
    const address = (view) => URL.createObjectURL(new Blob([bytes(view)], { type: "image/jpeg" }));
    pictures = model.get("_outcome_pictures").map((view) => Object.assign(new Image(), { src: address(view), alt: "" }));
    draw();
  }

  function follow() {
    picker.setAttribute("size", model.get("_picture").size);
    picker.value = model.get("region");
    draw();
  }

  picker.onchange = () => {
    model.set("region", picker.value);
    model.save_changes();
  };
  model.on("msg:custom", () => {
    pressed = false;
    draw();
  });
  model.on("change:_outcomes", draw);
  model.on("change:_outcome_pictures", loadPictures);
  for (const name of ["region", "_picture"]) model.on(`change:${name}`, follow);
  follow();
  loadPictures();
  return { picker, actions: element("div", "wbx-actions", ...buttons, note), below: [alert, cards] };
}

function render({ model, el }) {
  const answer = model.get("_answer");
  const ramp = bytes(answer.ramp);
  const placeOf = (token) => answer.tokens.findIndex((choice) => choice.index === token);
  let shown = placeOf(model.get("token"));
  let backdrop = null; // the decoded frame

  function choose(values) {
    for (const [name, value] of Object.entries(values)) model.set(name, value);
    model.save_changes();
  }

  function show(place) {
    shown = place;
    choose({ _page: Math.floor(place / answer.pageTokens) });
    draw();
  }

  function selector(name, title, labels, withAll) {
    const select = element("select", "", ...labels.map((label, index) => new Option(label, index)));
    if (withAll) select.prepend(new Option("all", ""));
    select.setAttribute("aria-label", title);
    select.onchange = () => choose({ [name]: select.value === "" ? null : Number(select.value) });
    const follow = () => (select.value = model.get(name) ?? "");
    model.on(`change:${name}`, follow);
    follow();
    return element("label", "", title, select);
  }

  // The space before a word stays outside its shade, or a sliver of that would hang at the end of a line.
  const gaps = answer.tokens.map((choice) => (/^ \S/.test(choice.text) ? " " : ""));
  const spans = answer.tokens.map((choice, place) => {
    const kind = SPECIAL.test(choice.text) ? "wbx-token wbx-special" : "wbx-token";
    const span = element("span", kind, choice.text.slice(gaps[place].length));
    span.style.background = `rgba(252, 150, 20, ${(0.7 * (1 - choice.probability)).toFixed(2)})`;
    span.onpointerenter = () => show(place);
    span.onclick = () => choose({ token: choice.index });
    return span;
  });
  const pieces = spans.flatMap((span, place) => [place ? gaps[place] : "", span]);
  const text = Object.assign(element("div", "wbx-answer", ...pieces), { tabIndex: 0, dir: "auto" });
  text.onpointerleave = () => show(placeOf(model.get("token")));
  text.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const next = answer.tokens[placeOf(model.get("token")) + step];
    if (next) choose({ token: next.index });
  };

  const slider = Object.assign(element("input", ""), { type: "range", min: 0 });
  slider.setAttribute("aria-label", "Frame");
  slider.oninput = () => choose({ frame: Number(slider.value) });
  const time = element("span", "wbx-time");
  const frames = element("label", "wbx-frames", "Frame", slider, time);

  const heads = canvasOf(answer.layers * 24, answer.heads * 24, "wbx-heads");
  heads.style.width = `${answer.layers * Math.min(22, 340 / answer.layers, 170 / answer.heads)}px`;
  const headAt = (event) => ({
    layer: Math.min(Math.floor((event.offsetX / heads.clientWidth) * answer.layers), answer.layers - 1),
    head: Math.min(Math.floor((event.offsetY / heads.clientHeight) * answer.heads), answer.heads - 1),
  });
  heads.onclick = (event) => choose(headAt(event));
  heads.onpointermove = (event) => (heads.title = `layer ${headAt(event).layer}, head ${headAt(event).head}`);

  const canvas = canvasOf(1, 1, "wbx-map");
  const caption = element("div", "wbx-caption wbx-muted");
  const facts = element("div", "wbx-facts");
  const methods = answer.saliencyMethods.map((name) => new Option(`saliency: ${name}`, name));
  const kind = element("select", "", new Option("attention", ""), ...methods);
  kind.setAttribute("aria-label", "Map");
  kind.onchange = () => choose({ saliency: kind.value || null });
  const headSelector = selector("head", "Head", numbered(answer.heads), true);
  const controls = element(
    "div",
    "wbx-controls",
    element("label", "", "Map", kind),
    selector("layer", "Layer", numbered(answer.layers), true),
    headSelector,
    ...(answer.media.length > 1 ? [selector("media", "Picture", answer.media, false)] : []),
  );
  const side = element(
    "div",
    "wbx-side",
    element("div", "wbx-muted", answer.model),
    Object.assign(element("div", "wbx-prompt", answer.prompt), { dir: "auto" }),
    text,
    element("div", "wbx-muted", "Hover for a token's map, and click to keep it. The less sure, the stronger the shade."),
    facts,
    controls,
    heads,
    element("div", "wbx-muted", "How much each head looks at the picture: layers across, heads down. Click one."),
  );
  const probe = probeParts(model, canvas);
  const left = element("div", "wbx-picture", probe.picker, frames, caption, probe.actions);
  const root = element("div", "wbx wb-live", left, side, ...probe.below);
  root.onkeydown = keepKeyFromNotebook;
  el.append(root);

  function drawHeads(levels) {
    const pen = heads.getContext("2d");
    const [layer, head] = [model.get("layer"), model.get("head")];
    pen.clearRect(0, 0, heads.width, heads.height);
    levels.forEach((level, index) => {
      pen.fillStyle = `rgba(43, 127, 255, ${0.08 + (0.92 * level) / 255})`;
      pen.fillRect(24 * Math.floor(index / answer.heads) + 1, 24 * (index % answer.heads) + 1, 22, 22);
    });
    if (layer === null && head === null) return;
    Object.assign(pen, { strokeStyle: "#fc9614", lineWidth: 4 });
    const [width, height] = [layer === null ? heads.width : 24, head === null ? heads.height : 24];
    pen.strokeRect(24 * layer + 2, 24 * head + 2, width - 4, height - 4);
  }

  function draw() {
    const [maps, picture, choice] = [model.get("_maps"), model.get("_picture"), answer.tokens[shown]];
    const [layer, head, row] = [model.get("layer"), model.get("head"), shown % answer.pageTokens];
    const wanted = [model.get("media"), Math.floor(shown / answer.pageTokens), layer, head];
    const arrived = String(maps.view) === String(wanted) && picture.media === wanted[0];
    const [method, saliency] = [model.get("saliency"), model.get("_saliency_map")];
    const saliencyArrived = String(saliency.view) === String([wanted[0], choice.index, layer, method]);
    const error = (arrived && maps.error) || (saliencyArrived && saliency.error);
    const ready = arrived && (!method || saliencyArrived) && !error && backdrop?.picture === picture;
    kind.value = method ?? "";
    headSelector.lastChild.disabled = Boolean(method);
    spans.forEach((span, place) => {
      span.classList.toggle("wbx-shown", place === shown);
      span.classList.toggle("wbx-kept", answer.tokens[place].index === model.get("token"));
    });
    const fact = (name, value) => element("div", "", element("span", "wbx-muted", name), element("b", "", value));
    facts.replaceChildren(
      fact(`Token ${choice.index}`, JSON.stringify(choice.text)),
      fact("Probability", choice.probability.toFixed(3)),
      fact("Runner-up", `${JSON.stringify(choice.runner_up)} ${choice.runner_up_probability.toFixed(3)}`),
      fact("On the picture", ready ? percent(maps.shares[row]) : "…"),
    );
    root.dataset.shown = ready ? [choice.index, layer, head, wanted[0], backdrop.frame] : "";
    root.classList.toggle("wbx-waiting", !ready);
    if (!ready) {
      const needsClick = method && choice.index !== model.get("token");
      caption.textContent = error || (needsClick ? "Click the token for its saliency map." : "Waiting for the kernel…");
      return;
    }
    const [[width, height], [rows, cols]] = [picture.size, (method ? saliency : maps).grid];
    const zoom = CANVAS_SIDE / Math.max(width, height);
    Object.assign(canvas, { width: Math.ceil(width * zoom), height: Math.ceil(height * zoom) });
    const pen = canvas.getContext("2d");
    pen.filter = "saturate(0.6)"; // so that a red or yellow object is not taken for heat
    pen.drawImage(backdrop.image, 0, 0, canvas.width, canvas.height);
    pen.filter = "none";
    const part = (view, index, length) => bytes(view).subarray(index * length, (index + 1) * length);
    const levels = method
      ? part(saliency.levels, backdrop.frame, rows * cols)
      : part(maps.levels, row * picture.frames.length + backdrop.frame, rows * cols);
    drawHeat(pen, levels, [rows, cols], [picture.extent[0] / width, picture.extent[1] / height], ramp);
    const crosses = method ? [] : maps.crosses[row].filter(([step]) => step === backdrop.frame).map((at) => at.slice(1));
    drawCrosses(pen, crosses, [(zoom * picture.extent[0]) / cols, (zoom * picture.extent[1]) / rows]);
    drawBoxes(pen, picture.boxes, zoom);
    drawHeads(part(maps.headLevels, row, answer.layers * answer.heads));
    const chosen = `layer ${layer ?? "mean"}, head ${head ?? "mean"}`;
    const attention = layer === null && head === null ? "Contrast with a generic prompt" : `Raw attention of ${chosen}`;
    const merged = rows * cols < maps.fullGrid[0] * maps.fullGrid[1] ? `, merged from ${maps.fullGrid.join("×")}` : "";
    const sinks = crosses.length ? " · sinks are crossed" : "";
    caption.textContent = `${method ? `Saliency: ${saliency.legend}` : attention} · ${rows}×${cols} cells${merged}${sinks}`;
  }

  async function loadFrame() {
    const picture = model.get("_picture");
    const current = () => Math.min(model.get("frame"), picture.frames.length - 1);
    const frame = current();
    Object.assign(slider, { max: picture.frames.length - 1, value: frame });
    frames.hidden = picture.frames.length < 2;
    time.textContent = picture.names[frame];
    const image = await createImageBitmap(new Blob([bytes(picture.frames[frame])]));
    if (picture !== model.get("_picture") || frame !== current()) return image.close();
    backdrop?.image.close();
    backdrop = { picture, frame, image };
    draw();
  }

  for (const name of ["_maps", "_saliency_map", "saliency", "layer", "head", "media"]) model.on(`change:${name}`, draw);
  for (const name of ["_picture", "frame"]) model.on(`change:${name}`, loadFrame);
  model.on("change:token", () => show(placeOf(model.get("token"))));
  loadFrame();
}

export default { render };
