import { button, element } from "../interactive/dom.js";

/** The card. Its details are a button for each rank, above the panel of the chosen one. */
export function render({ summary, chosen, ranks }) {
  const card = element("div", { class: "ddpn-errors" });
  card.innerHTML = summary; // our own markup, escaped where it was made
  if (!ranks.length) return card;
  const panel = element("div", { "aria-live": "polite" });
  const choose = (position) => {
    panel.innerHTML = ranks[position].panel;
    for (const [index, each] of buttons.entries()) {
      each.setAttribute("aria-pressed", index === position);
    }
  };
  const buttons = ranks.map(({ label, role }, position) =>
    button(label, () => choose(position), { class: `ddpn-${role}` }),
  );
  choose(chosen);
  const grid = element("div", { class: "ddpn-grid" }, buttons);
  const title = element("summary", {}, "Details: each rank's traceback and last output");
  card.append(element("details", { class: "ddpn-details" }, title, grid, panel));
  return card;
}
