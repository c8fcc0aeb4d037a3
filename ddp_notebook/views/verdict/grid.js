import { button, element } from "../interactive/dom.js";

/** A button for each rank, above the panel of the one that is chosen. */
export function render({ headline, chosen, ranks }) {
  const panel = element("div", { "aria-live": "polite" });
  const choose = (position) => {
    panel.innerHTML = ranks[position].panel; // our own markup, escaped where it was made
    for (const [index, each] of buttons.entries()) {
      each.setAttribute("aria-pressed", index === position);
    }
  };
  const buttons = ranks.map(({ label, role }, position) =>
    button(label, () => choose(position), { class: `ddpn-${role}` }),
  );
  choose(chosen);
  const grid = element("div", { class: "ddpn-grid" }, buttons);
  return element("div", { class: "ddpn-errors" }, element("b", {}, headline), grid, panel);
}
