// What this browser tab remembers over a reload: its key on the server, its fields and its unsent actions.
const name = `vlm-workbench ${location.pathname}`;

wb.randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const newVisit = () => ({ visit: wb.randomId(), hasActed: false, filled: 0, outbox: [] });
wb.kept = { ...newVisit(), typed: {}, openTab: null };

// A frame may be denied storage, and storage may be full. The page then works until it is reloaded.
try {
  Object.assign(wb.kept, JSON.parse(sessionStorage.getItem(name)));
} catch {}
wb.save = () => {
  try {
    sessionStorage.setItem(name, JSON.stringify(wb.kept));
  } catch {}
};

// A duplicated tab starts with a copy of the storage. The original tells it to take a key of its own.
const others = new BroadcastChannel(name);
others.onmessage = ({ data }) => {
  if (data.opened === wb.kept.visit) others.postMessage({ taken: data.opened });
  if (data.taken === wb.kept.visit) {
    Object.assign(wb.kept, newVisit());
    wb.save();
    wb.sync();
  }
};
others.postMessage({ opened: wb.kept.visit });
