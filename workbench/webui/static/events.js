// From clicks, keys and files to actions. A button is Gradio's, under "do-ACTION", or has `data-action`.
async function copy(button) {
  const code = button.closest("details").querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    button.textContent = "Selected: press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action], [id^='do-'], [data-copy], [data-cancel], [role='tab']");
  // The second click of a double click would land on whatever the first has put there.
  if (!button || event.detail > 1) return;
  // Selecting an answer's text, or unfolding its reasoning, is no press of the turn around it.
  if (button.matches(".turn") && (!getSelection().isCollapsed || event.target.closest("summary"))) return;
  const { action, cancel, ...data } = button.dataset;
  if (button.role === "tab") {
    wb.kept.openTab = button.textContent;
    wb.save();
  } else if ("copy" in data) {
    event.preventDefault();
    copy(button);
  } else if (cancel) wb.cancelUpload(cancel);
  else wb.send(action ?? button.id.slice(3), data);
});

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  const submit = wb.fields[wb.nameOf(target)]?.submit;
  if (submit && key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!event.repeat) wb.send(submit);
  } else if (target.matches("[data-action]:not(button, input)") && ["Enter", " "].includes(key)) {
    event.preventDefault();
    target.click();
  }
}, true);

document.addEventListener("change", ({ target }) => {
  if (!target.dataset.upload || !target.files.length) return;
  wb.send(target.dataset.upload, { ...target.dataset }, [...target.files]);
  target.value = "";
});

function takeFiles(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  const target = [...document.querySelectorAll("[data-drop]")].findLast((element) => element.checkVisibility());
  wb.send(target.dataset.drop, {}, [...transfer.files]);
}

document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
// Word processors copy text together with a picture of it.
document.addEventListener("paste", (event) => event.clipboardData.getData("text/plain") || takeFiles(event, event.clipboardData));

// Go back to the tab that was open, once Gradio has drawn it.
function reopenTab() {
  const tabs = [...document.querySelectorAll("[role='tab']")];
  if (tabs.length) tabs.find((tab) => tab.textContent === wb.kept.openTab)?.click();
  else requestAnimationFrame(reopenTab);
}
reopenTab();
