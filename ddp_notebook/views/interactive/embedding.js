import { element } from "./dom.js";

/** Define the element `tag`, which shows `render(data)` in place of the element before it. */
export function define(tag, style, render) {
  if (customElements.get(tag)) return;
  const lastFrames = new Map();
  // The browser calls this for each such element, whenever and however a front end adds it.
  class View extends HTMLElement {
    async connectedCallback() {
      if (this.shadowRoot) return;
      // A shadow root keeps the page's styles out, and ours in.
      const root = this.attachShadow({ mode: "open" });
      root.append(element("style", {}, style));
      const [key, fallback] = [this.dataset.frameOf, this.previousElementSibling];
      const show = (made) => {
        if (made.parentNode !== root) root.replaceChildren(root.firstChild, made);
        fallback.style.display = "none";
      };
      // The last frame stays in view while this one is unpacked, so that nothing flickers.
      if (lastFrames.get(key)?.isConnected === false) show(lastFrames.get(key));
      const data = await unpack(this.dataset.packed);
      const last = lastFrames.get(key);
      if (last && !this.isConnected && last.isConnected) return; // a later frame has it
      const made = render(data, last, last?.parentNode === root);
      if (key) lastFrames.set(key, made);
      show(made);
      // Otherwise the notebook takes keys that are typed here as its own shortcuts.
      this.setAttribute("data-lm-suppress-shortcuts", "true");
      this.addEventListener("keydown", (event) => event.stopPropagation());
    }
  }
  customElements.define(tag, View);
}

function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}
