// Runs in a notebook's page whenever the cell's output is drawn, which may be long after the panel has gone.
(async (place) => {
  if (document.body.matches(".jp-Notebook")) return; // an export, whose readers have no panel to ask for
  const { check, onHub } = place.dataset;
  const reply = await fetch(check).catch(() => null);
  const note = place.querySelector("p");
  if (reply?.status === 204) {
    const frame = document.importNode(place.querySelector("template").content.firstChild);
    const link = document.createElement("a");
    Object.assign(link, { href: frame.src, target: "_blank", textContent: "Open the panel in a tab" });
    note.replaceWith(frame, link);
  } else if (onHub && reply?.status === 404) {
    note.textContent =
      "The panel needs jupyter-server-proxy, which this JupyterHub lacks. Run pip install jupyter-server-proxy " +
      "in the environment of your Jupyter server, or ask its administrator to. Then restart your server " +
      "from the Hub Control Panel, and run the cell again.";
  } else if (!onHub) {
    note.append(" If the kernel is on another machine, give the panel a fixed port, and forward that with ssh -L.");
  }
})(document.currentScript.parentElement.querySelector(".wb-panel-place"));
