import { element } from "../interactive/dom.js";

const ENTRIES = [
  [".ddpx-split", "split", "split"],
  [".ddpx-bucket", "bucket", "bucket"],
  [".ddpx-ribbon", "ribbon", "gradients, as wide as their bytes"],
  [".ddpx-waits", "waits", "ready, but waiting"],
  [".ddpx-frozen", "frozen", "has frozen or ignored parameters"],
  [".ddpx-fold", "fold", "repeats, not to scale"],
];

/** An entry for each kind of mark that this picture has. */
export function legend(svg) {
  return ENTRIES.filter(([selector]) => svg.querySelector(selector)).map(([, kind, text]) =>
    element("span", { class: "ddpx-entry" }, element("i", { "data-swatch": kind }), text),
  );
}
