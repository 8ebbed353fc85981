// A part is an element with `data-part`, which shows the HTML last given under that name.
const contents = new Map();
const painted = new WeakMap();

// Changing only what differs keeps the focus, the scroll position, and a click that is under way.
function patch(parent, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(node);
    if (old.nodeName !== node.nodeName || old.name !== node.name || old.dataset?.part !== node.dataset?.part) {
      return old.replaceWith(node);
    }
    if (old.nodeType !== Node.ELEMENT_NODE) return old.data === node.data || (old.data = node.data);
    if (old.isEqualNode(node)) return;
    for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue; // the user opens and closes <details>
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    if (!old.dataset.part) patch(old, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function paint() {
  for (const part of document.querySelectorAll("[data-part]")) {
    const html = contents.get(part.dataset.part);
    if (html === undefined || painted.get(part) === html) continue;
    painted.set(part, html);
    const template = document.createElement("template");
    template.innerHTML = html;
    patch(part, template.content);
  }
  wb.restoreFields();
}

wb.show = (parts) => {
  for (const [name, html] of Object.entries(parts)) contents.set(name, html);
  paint();
};
wb.escape = (text) => text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);

new MutationObserver(paint).observe(document.body, { childList: true, subtree: true });
