import { element, refill } from "../interactive/dom.js";
import { Zoomable } from "../interactive/zoom.js";

/** Charts under each other. Choosing a bar shows its entry of `details`. */
export function render({ pictures, key, details, model }) {
  const charts = pictures.map((picture) => new Zoomable(picture));
  const facts = element("div", { class: "ddpn-facts", "aria-live": "polite" });
  const bars = charts[0].svg.querySelectorAll("[data-link]");
  const mark = (links) => {
    for (const bar of bars) bar.classList.toggle("ddpx-chosen", links.includes(bar.dataset.link));
  };
  for (const bar of bars) {
    const choose = () => {
      const { link } = bar.dataset;
      mark([link]);
      const names = (details[link] ?? []).map((name) => element("code", {}, name));
      refill(facts, element("b", {}, bar.querySelector("title").textContent), names);
    };
    bar.setAttribute("role", "button");
    bar.setAttribute("tabindex", 0);
    bar.addEventListener("click", choose);
    bar.addEventListener("keydown", (event) => event.key === "Enter" && choose());
  }
  // An explorer of the same model in this page says what is selected there.
  document.addEventListener("ddpn-select", ({ detail }) => {
    if (detail.model === model) mark(detail.links);
  });
  const bar = element("div", { class: "ddpn-key" }, key, model && charts[0].controls());
  const [first, ...rest] = charts.map((chart) => chart.pane);
  return element("div", { class: "ddpn-panel" }, first, bar, facts, rest);
}
