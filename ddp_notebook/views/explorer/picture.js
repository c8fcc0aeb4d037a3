import { button, element, refill } from "../interactive/dom.js";
import { Zoomable } from "../interactive/zoom.js";
import { legend } from "./legend.js";

/** The overview under its legend. `choose(kind, number)` hears of a click on a box. */
export class Picture {
  constructor(model, choose) {
    Object.assign(this, { model, choose, marked: [null, [], []] });
    this.bar = element("div", { class: "ddpx-legend" });
    this.pane = element("div");
    this.root = element("div", {}, this.bar, this.pane);
    this.draw(Boolean(model.folded));
  }

  draw(folded) {
    const chart = new Zoomable(folded ? this.model.folded : this.model.picture);
    this.pane.replaceWith(chart.pane);
    this.pane = chart.pane;
    this.boxes = [...chart.pane.querySelectorAll(".ddpx-box")];
    for (const box of this.boxes) this.activate(box);
    const toggle = button(folded ? "Unfold repeats" : "Fold repeats", () => this.draw(!folded), {
      "data-key": "fold",
    });
    const controls = [this.model.folded && toggle, chart.controls()];
    refill(this.bar, legend(chart.pane), element("span", { class: "ddpx-controls" }, controls));
    this.mark(...this.marked);
  }

  activate(box) {
    const choose = () => this.choose(box.dataset.kind, Number(box.dataset.number));
    box.setAttribute("role", "button");
    box.setAttribute("tabindex", 0);
    box.addEventListener("click", choose);
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      choose();
    });
  }

  /** The box that stands for a split or a bucket. */
  boxOf(kind, number) {
    return this.boxes.find(
      ({ dataset: box }) => box.kind === kind && box.number <= number && number <= box.last,
    );
  }

  /** Outline what is selected, and more faintly the splits and buckets that go with it. */
  mark(selected, splits, buckets) {
    this.marked = [selected, splits, buckets];
    const chosen = selected && this.boxOf(selected.kind, selected.number);
    const boxes = (kind, numbers) =>
      [...new Set(numbers)].filter((n) => n !== null).map((n) => this.boxOf(kind, n));
    const related = new Set([...boxes("split", splits), ...boxes("bucket", buckets), chosen]);
    for (const box of this.boxes) {
      box.classList.toggle("ddpx-chosen", box === chosen);
      box.classList.toggle("ddpx-related", box !== chosen && related.has(box));
      box.setAttribute("aria-pressed", box === chosen);
    }
    const names = new Set([...related].map((box) => box && box.dataset.kind + box.dataset.number));
    for (const ribbon of this.pane.querySelectorAll(".ddpx-ribbon")) {
      const { split, bucket } = ribbon.dataset;
      const joins = names.has(`split${split}`) && names.has(`bucket${bucket}`);
      ribbon.classList.toggle("ddpx-chosen", joins);
    }
  }
}
