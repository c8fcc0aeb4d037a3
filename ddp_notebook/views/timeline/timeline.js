import { count, element, refill } from "../interactive/dom.js";
import { SharedSelection } from "../interactive/selection.js";
import { Zoomable } from "../interactive/zoom.js";

/** A step's timeline, with the selected split or bucket under it, and each step's length. */
export function render({ timeline, lengths, legend, key, layout, parameters }) {
  const chart = new Zoomable(timeline);
  const facts = element("div", { class: "ddpn-facts", "aria-live": "polite" });
  const bars = [...chart.svg.querySelectorAll("[data-link]")];
  const selection = new SharedSelection(layout, show);

  function show(selected, clicked) {
    const link = selected && `${selected.kind} ${selected.number}`;
    for (const bar of bars) bar.classList.toggle("ddpx-chosen", bar.dataset.link === link);
    const bar = clicked ?? bars.find((each) => each.dataset.link === link);
    if (!bar) return refill(facts, bars.length && "Click a split or a bucket for its parameters.");
    const names = (parameters[link] ?? []).map((name) => element("code", {}, name));
    const title = element("b", {}, bar.querySelector("title").textContent);
    refill(facts, title, element("span", {}, `${count(names.length, "parameter")}:`), names);
  }

  for (const bar of bars) {
    const choose = () => {
      const [kind, number] = bar.dataset.link.split(" ");
      selection.set(kind, Number(number));
      show(selection.current, bar);
    };
    bar.setAttribute("role", "button");
    bar.setAttribute("tabindex", 0);
    bar.addEventListener("click", choose);
    bar.addEventListener("keydown", (event) => event.key === "Enter" && choose());
  }
  show(selection.current);
  const entries = Object.entries(legend).map(([name, colour]) =>
    element("span", {}, element("i", { style: `background:${colour}` }), name),
  );
  return element(
    "div",
    { class: "ddpn-panel" },
    element("div", { class: "ddpn-key" }, key),
    element("div", { class: "ddpn-key" }, entries, chart.controls()),
    chart.pane,
    facts,
    new Zoomable(lengths).pane,
  );
}
