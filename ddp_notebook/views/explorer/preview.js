import { count, element, refill, size, soft } from "../interactive/dom.js";

/** The slider that shows the splits that wrap() would make at other bucket sizes. */
export function preview(model) {
  const { predictions } = model;
  const present = Math.max(...model.caps) / 2 ** 20;
  const gaps = predictions.map((each) => Math.abs(each.cap_mb - present));
  const start = gaps.indexOf(Math.min(...gaps));

  const reading = element("output");
  const result = element("div");
  const slider = element("input", {
    type: "range",
    "aria-label": "Bucket size",
    max: predictions.length - 1,
    value: start,
    oninput: () => {
      show(predictions[slider.value]);
      chooseForApply(slider);
    },
  });

  function show({ cap_mb: cap, graphs, buckets }) {
    const all = graphs.flat().reduce((sum, [bytes]) => sum + bytes, 0);
    const runs = []; // of splits that have the same size
    graphs.forEach((splits, graph) => {
      splits.forEach(([bytes, ops], number) => {
        const last = runs.at(-1);
        if (number && last.bytes === bytes && last.ops === ops) last.times++;
        else runs.push({ bytes, ops, times: 1, afterBreak: graph && !number });
      });
    });
    const boxes = runs.map(({ bytes, ops, times, afterBreak }) => {
      const text = `${times > 1 ? `${times} × ` : ""}${size(bytes)}`;
      const attributes = {
        class: afterBreak ? "ddpx-after-break" : undefined,
        style: `flex-grow:${bytes * times}`,
        title: `${text}, ${count(ops, "operation")}`,
      };
      return element("div", attributes, bytes * times > all / 12 ? text : "\u00a0");
    });
    const line = model.line.join(`=${cap}`);
    slider.setAttribute("aria-valuetext", `${cap} MiB`);
    refill(
      reading,
      element("b", {}, "Prediction, not compiled: "),
      `${count(graphs.flat().length, "split")} at ${cap} MiB`,
      buckets && `, in ${count(buckets, "bucket")}`,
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

  reading.append(soft(`now ${predictions[start].cap_mb} MiB`));
  const bar = element("div", { class: "ddpx-bar" }, "Try another bucket size", slider, reading);
  return element("div", { class: "ddpx-section ddpx-preview" }, bar, result);
}

/** Where the Apply button follows the explorer, set its menu to the slider's bucket size. */
function chooseForApply(slider) {
  const { host } = slider.getRootNode();
  const menus = host?.closest(".jp-OutputArea, .output")?.querySelectorAll(".ddpn-controls select");
  const follows = (each) => host.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_FOLLOWING;
  const menu = [...(menus ?? [])].find(follows);
  if (menu?.length !== Number(slider.max) + 1) return;
  menu.selectedIndex = slider.value;
  menu.dispatchEvent(new Event("change", { bubbles: true }));
}
