// Gradio's picture and video components decode and convert what they are given, which ruins 16-bit
// and HEIC files. This sends the bytes as they are. Gradio supplies `element`, `trigger` and `upload`.
const input = element.querySelector("input");

async function send(chosen) {
  const files = [];
  const failed = [];
  element.classList.add("sending");
  for (const file of chosen) {
    try {
      const { path } = await upload(file); // the panel's folder, then a hash and a name
      files.push({ stored: path.split(/[\\/]/).slice(-2).join("/"), name: file.name });
    } catch {
      failed.push(file.name);
    }
  }
  element.classList.remove("sending");
  input.value = "";
  trigger("upload", { files, failed });
}

function take(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  send([...transfer.files]);
}

input.addEventListener("change", () => input.files.length && send([...input.files]));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => take(event, event.dataTransfer));
// Word processors copy text together with a picture of it.
document.addEventListener("paste", (event) => event.clipboardData.getData("text/plain") || take(event, event.clipboardData));
element.dataset.ready = "";
