// Gradio's picture and video components decode and convert what they are given, which ruins 16-bit
// and HEIC files. This sends the bytes as they are.

// Resolves to the file's place in the panel's folder, to null if it was refused, or to undefined if the connection failed.
function post(file, signal, onProgress) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest(); // fetch does not report progress
    const body = new FormData();
    body.append("files", file, file.name);
    request.upload.onprogress = (event) => onProgress((file.size * event.loaded) / event.total);
    request.onloadend = () => {
      if (request.status === 200) resolve(JSON.parse(request.response)[0].split(/[\\/]/).slice(-2).join("/"));
      else resolve(wb.isDown(request.status) ? undefined : null);
    };
    signal.onabort = () => request.abort();
    request.open("POST", "gradio_api/upload");
    request.send(body);
  });
}

const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(() => true, () => false);

wb.nameOfFile = (file) => file.webkitRelativePath || file.name;

// The files that arrived. Each is tried again for as long as the connection is down.
wb.upload = async (files, signal, onProgress) => {
  const total = files.reduce((sum, file) => sum + file.size, 0) || 1;
  const arrived = [];
  let sent = 0;
  for (const file of files) {
    let stored;
    while (stored === undefined && !signal.aborted && (await isReadable(file))) {
      stored = await post(file, signal, (bytes) => onProgress((sent + bytes) / total));
      if (stored === undefined && !signal.aborted) await wb.pause();
    }
    if (stored) arrived.push({ stored, name: wb.nameOfFile(file) });
    sent += file.size;
  }
  return signal.aborted ? [] : arrived;
};
