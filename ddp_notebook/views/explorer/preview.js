import { count, element, refill, size, soft } from "../interactive/dom.js";
import { predict, wouldBeReduced } from "./predict.js";

const MIB = 2 ** 20;
const CAPS = [
  0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 25, 32, 50, 64, 100, 128, 200,
  256, 512, 1024, 2048,
];

/** The slider that predicts the splits at other bucket sizes. */
export function preview(model) {
  const parameters = model.parameters.filter(wouldBeReduced);
  const reduced = new Set(parameters.map((each) => each.name));
  const total = parameters.reduce((sum, each) => sum + each.bytes, 0) / MIB;
  const present = Number((Math.max(...model.caps) / MIB).toPrecision(4));
  const useful = CAPS.filter((cap) => cap > total / 300 && cap < total * 2);
  const caps = [...new Set([...useful, present])].sort((a, b) => a - b);

  const reading = element("output");
  const result = element("div");
  const slider = element("input", {
    type: "range",
    "aria-label": "Bucket size",
    max: caps.length - 1,
    value: caps.indexOf(present),
    oninput: () => show(caps[slider.value]),
  });

  function show(cap) {
    const graphs = model.graphs.map((graph) => predict(graph, reduced, Math.floor(cap * MIB)));
    const all = graphs.flat().reduce((sum, split) => sum + split.bytes, 0);
    const boxes = graphs.flatMap((splits, graph) =>
      splits.map((split, number) =>
        element(
          "div",
          {
            class: graph && !number ? "ddpx-after-break" : undefined,
            style: `flex-grow:${split.bytes}`,
            title: `${size(split.bytes)}, ${count(split.ops, "operation")}`,
          },
          split.bytes > all / 14 ? size(split.bytes) : "\u00a0",
        ),
      ),
    );
    const line = model.line.join(`=${cap}`);
    slider.setAttribute("aria-valuetext", `${cap} MiB`);
    refill(
      reading,
      element("b", {}, "Prediction, not compiled: "),
      `${count(boxes.length, "split")} at ${cap} MiB`,
    );
    refill(
      result,
      element("div", { class: "ddpx-strip" }, boxes),
      element(
        "div",
        { class: "ddpx-bar" },
        soft("To apply it in a %%ddp cell:"),
        element("code", {}, line),
      ),
    );
  }

  reading.append(soft(`now ${present} MiB`));
  const bar = element("div", { class: "ddpx-bar" }, "Try another bucket size", slider, reading);
  return element("div", { class: "ddpx-section ddpx-preview" }, bar, result);
}
