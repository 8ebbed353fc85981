// <wb-region size="640,480"> goes round a picture, and lets a user choose a region of it.
// The property `value` is [x1, y1, x2, y2] in whole pixels of `size`, or null. A user's choice fires "change".
// The explorer and the panel both run this file. It keeps its names in a block, and may run twice in a page.
if (!customElements.get("wb-region")) {
  const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  const STEPS = 32; // presses of an arrow key from one edge of the picture to the other
  const SLIP = 4; // a pointer that moves fewer screen pixels has clicked, not dragged
  const SHADOW = `<style>
    :host { position: relative; display: block; width: fit-content; max-width: 100%; }
    #surface { position: absolute; inset: 0; border-radius: 6px; cursor: crosshair; touch-action: pinch-zoom; user-select: none; }
    #surface:focus-visible { outline: 2px solid #2b7fff; outline-offset: 2px; }
    #box { position: absolute; box-sizing: border-box; border: 2px solid #ffc400; box-shadow: 0 0 0 1px #1c2026, inset 0 0 0 1px #1c2026; cursor: move; }
    #spoken { position: absolute; width: 1px; height: 1px; overflow: hidden; clip-path: inset(50%); }
    </style><slot></slot>
    <div id="surface" tabindex="0" role="application"
      aria-label="Region. Arrow keys move it, Shift and arrow keys resize it, and Escape clears it.">
      <div id="box" hidden></div><div id="spoken" aria-live="polite"></div></div>`;

  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

  class RegionPicker extends HTMLElement {
    #value = null;
    #drag = null; // the pointer, where it went down, the value then, and whether it holds the box

    constructor() {
      super();
      this.attachShadow({ mode: "open" }).innerHTML = SHADOW;
      const surface = this.#part("surface");
      surface.onpointerdown = (event) => this.#press(event);
      surface.onpointermove = (event) => this.#follow(event);
      surface.onpointerup = (event) => this.#release(event);
      surface.onpointercancel = () => this.#cancel();
      surface.onkeydown = (event) => this.#key(event);
    }

    get value() {
      return this.#value;
    }

    set value(region) {
      const box = this.#part("box");
      this.#value = region;
      box.hidden = !region;
      if (!region) return;
      const [x1, y1, x2, y2] = region.map((side, index) => (100 * side) / this.#size[index % 2]);
      box.style.inset = `${y1}% ${100 - x2}% ${100 - y2}% ${x1}%`;
    }

    get #size() {
      return this.getAttribute("size").split(",").map(Number);
    }

    #part(id) {
      return this.shadowRoot.getElementById(id);
    }

    #pixel({ clientX, clientY }) {
      const { left, top, width, height } = this.getBoundingClientRect();
      const shares = [(clientX - left) / width, (clientY - top) / height];
      return shares.map((share, axis) => Math.round(clamp(share, 0, 1) * this.#size[axis]));
    }

    #moved(region, shift) {
      const kept = shift.map((by, axis) => clamp(by, -region[axis], this.#size[axis] - region[axis + 2]));
      return region.map((side, index) => side + kept[index % 2]);
    }

    #resized(region, growth) {
      const end = (axis) => clamp(region[axis + 2] + growth[axis], region[axis] + 1, this.#size[axis]);
      return [region[0], region[1], end(0), end(1)];
    }

    #press(event) {
      if (!event.isPrimary || event.button) return;
      event.currentTarget.setPointerCapture(event.pointerId);
      // A box that fills the picture could not move, and would leave no room to draw another.
      const holds = event.target.id === "box" && String(this.#value) !== String([0, 0, ...this.#size]);
      this.#drag = { down: event, from: this.#pixel(event), before: this.#value, holds, begun: false };
    }

    #follow(event) {
      const drag = this.#drag;
      if (drag?.down.pointerId !== event.pointerId) return;
      drag.begun ||= Math.hypot(event.clientX - drag.down.clientX, event.clientY - drag.down.clientY) >= SLIP;
      if (!drag.begun) return;
      const [[x1, y1], [x2, y2]] = [drag.from, this.#pixel(event)];
      const drawn = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
      this.value = drag.holds ? this.#moved(drag.before, [x2 - x1, y2 - y1]) : drawn;
    }

    #release(event) {
      if (this.#drag?.down.pointerId !== event.pointerId) return;
      const region = this.#value;
      if (!this.#drag.begun || region[0] === region[2] || region[1] === region[3]) return this.#cancel();
      this.#drag = null;
      this.#choose(region);
    }

    #cancel() {
      if (this.#drag) this.value = this.#drag.before;
      this.#drag = null;
    }

    #key(event) {
      const arrow = ARROWS[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey || !(arrow || event.key === "Escape")) return;
      event.preventDefault();
      if (this.#drag) return this.#cancel();
      if (!arrow) return this.#choose(null);
      const size = this.#size;
      if (!this.#value) {
        const middle = [...size.map((side) => Math.floor((3 * side) / 8)), ...size.map((side) => Math.ceil((5 * side) / 8))];
        return this.#choose(middle);
      }
      const step = arrow.map((sign, axis) => sign * Math.ceil(size[axis] / STEPS));
      this.#choose(event.shiftKey ? this.#resized(this.#value, step) : this.#moved(this.#value, step));
    }

    #choose(region) {
      this.value = region;
      this.#part("spoken").textContent = region ? `Region ${region.join(", ")}` : "No region";
      this.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }

  customElements.define("wb-region", RegionPicker);
}
