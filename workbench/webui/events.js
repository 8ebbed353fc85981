// Runs once for each HTML component. Gradio supplies `element` and `trigger`.
element.addEventListener("click", async (event) => {
  const button = event.target.closest("[data-action], [data-copy]");
  if (!button) return;
  if (button.dataset.action) return trigger("select", { ...button.dataset });
  event.preventDefault();
  const code = element.querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    button.textContent = "Selected: press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
});

element.addEventListener("keydown", (event) => {
  if (event.target.matches("span[data-action]") && ["Enter", " "].includes(event.key)) {
    event.preventDefault();
    event.target.click();
  }
});
