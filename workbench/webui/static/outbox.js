// Actions wait here, in order, until the server has answered them. See sync.py for the other side.
const uploads = new Map(); // by the action's id, while its files are on their way
const digests = {};
let running = false;
let wanted = false;
let offline = false;

// A proxy answers for a server that it cannot reach.
wb.isDown = (status) => status === 0 || status > 500;
wb.pause = () => new Promise((resolve) => setTimeout(resolve, 500));

wb.send = (name, data = {}, files = []) => {
  const action = { id: wb.randomId(), name, data, fields: wb.values(), missing: files.map(wb.nameOfFile) };
  action.isUpload = files.length > 0;
  for (const [field, { taken, submit }] of Object.entries(wb.fields)) {
    if (taken && submit === name) {
      action.taken = action.fields[field];
      wb.set(field, "");
    }
  }
  wb.kept.outbox.push(action);
  if (action.isUpload) upload(action, files);
  wb.sync();
};

wb.cancelUpload = (id) => uploads.get(id)?.controller.abort();

async function upload(action, files) {
  const state = { controller: new AbortController(), share: 0 };
  uploads.set(action.id, state);
  action.files = await wb.upload(files, state.controller.signal, (share) => {
    state.share = share;
    showOutbox();
  });
  const arrived = new Set(action.files.map((file) => file.name));
  action.missing = action.missing.filter((name) => !arrived.has(name));
  uploads.delete(action.id);
  wb.sync();
}

// Nothing passes an upload, except a Stop.
function next() {
  const [first] = wb.kept.outbox;
  return uploads.has(first?.id) ? wb.kept.outbox.find(({ name }) => name.endsWith(".stop")) : first;
}

wb.sync = async () => {
  wanted = true;
  wb.save();
  showOutbox();
  if (running) return;
  running = true;
  while (wanted || next()) {
    wanted = false;
    const action = next();
    const visit = wb.kept.visit;
    const reply = await exchange(action);
    offline = !reply;
    if (reply && visit === wb.kept.visit) take(reply, action);
    wanted ||= offline || reply.busy;
    showOutbox();
    if (offline) await wb.pause();
  }
  running = false;
};

async function exchange(action) {
  const { visit, hasActed, filled } = wb.kept;
  const body = JSON.stringify({ visit, has_acted: hasActed, filled, digests, action });
  try {
    const response = await fetch("sync", { method: "POST", headers: { "content-type": "application/json" }, body });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

function take(reply, action) {
  const { kept } = wb;
  kept.hasActed = Boolean(action) || (kept.hasActed && !reply.forgotten);
  kept.outbox = kept.outbox.filter((waiting) => waiting !== action);
  if (reply.forgotten || (reply.failed && action.isUpload)) {
    // These were meant for files that the server does not have.
    for (const waiting of kept.outbox) waiting.blocked = !waiting.isUpload && !waiting.name.endsWith(".stop");
  }
  const parts = {};
  for (const [name, [digest, html]] of Object.entries(reply.parts)) [digests[name], parts[name]] = [digest, html];
  wb.show(parts);
  for (const { number, name, text, expected } of reply.fills) {
    if (number > kept.filled && wb.value(name) === expected) wb.set(name, text);
    kept.filled = Math.max(kept.filled, number);
  }
  wb.save();
  if (reply.download) download(reply.download);
}

function download({ name, content }) {
  const href = URL.createObjectURL(new Blob([Uint8Array.from(atob(content), (byte) => byte.charCodeAt(0))]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function uploadLine({ id, missing, files }) {
  const state = uploads.get(id);
  const names = files?.length ? files.map((file) => file.name) : missing;
  const what = wb.escape(names.length === 1 ? names[0] : `${names.length} files`);
  if (!state) return `<p class="upload"><span>Reading <b>${what}</b></span><progress></progress></p>`;
  return `<p class="upload"><span>Uploading <b>${what}</b></span><progress value="${state.share}"></progress>
    <button data-cancel="${id}">Cancel</button></p>`;
}

function showOutbox() {
  const { outbox } = wb.kept;
  const lost = '<p class="warning offline">The panel cannot be reached. Your work is kept, and this page keeps trying.</p>';
  const reason = offline ? "the connection" : outbox.some((action) => action.isUpload) ? "the upload" : "";
  const question = ({ taken }) =>
    `<div class="turn waiting"><div class="asked"><p dir="auto">${wb.escape(taken)}</p></div>
    <p class="aside">${reason && `Waiting for ${reason}`}</p></div>`;
  wb.show({
    outbox: (offline ? lost : "") + outbox.filter((action) => action.isUpload).map(uploadLine).join(""),
    waiting: outbox.filter((action) => action.taken?.trim()).map(question).join(""),
  });
}

wb.sync();
