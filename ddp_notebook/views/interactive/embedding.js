import { element } from "./dom.js";

/** Define the element `tag`, which shows `render(data)` in place of the element before it. */
export function define(tag, style, render) {
  if (customElements.get(tag)) return;
  // The browser calls this for each such element, whenever and however a front end adds it.
  class View extends HTMLElement {
    async connectedCallback() {
      if (this.shadowRoot) return;
      // A shadow root keeps the page's styles out, and ours in.
      const root = this.attachShadow({ mode: "open" });
      root.append(element("style", {}, style), render(await unpack(this.dataset.packed)));
      this.previousElementSibling.style.display = "none";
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
