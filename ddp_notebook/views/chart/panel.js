import { element } from "../interactive/dom.js";
import { Zoomable } from "../interactive/zoom.js";

/** A chart that fits its pane, above its key. */
export function render({ picture, key }) {
  const caption = element("div", { class: "ddpn-key" }, key);
  return element("div", { class: "ddpn-panel" }, new Zoomable(picture).pane, caption);
}
