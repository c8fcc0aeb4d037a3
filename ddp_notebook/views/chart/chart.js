import { element, refill } from "../interactive/dom.js";
import { coloured, drag, Plot, press } from "./plot.js";

const SMOOTHINGS = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];

/** The chart of logged values. `choices` are the reader's, and last from frame to frame. */
class LogChart {
  constructor(choices = { hidden: new Set(), smoothing: 0, byName: new Map() }) {
    Object.assign(this, { choices, plots: new Map() });
    for (const name of ["plots", "legend", "key"]) {
      this[`${name}Box`] = element("div", { class: `ddpn-${name}` });
    }
    const foot = element("div", { class: "ddpn-foot" }, this.slider(), this.keyBox);
    this.root = element("div", { class: "ddpn-chart" }, this.plotsBox, this.legendBox, foot);
    this.root.chart = this;
  }

  slider() {
    const [max, value] = [SMOOTHINGS.length - 1, SMOOTHINGS.indexOf(this.choices.smoothing)];
    const shown = element("output", {}, this.choices.smoothing || "off");
    const oninput = () => {
      this.choices.smoothing = SMOOTHINGS[input.value];
      shown.textContent = this.choices.smoothing || "off";
      this.draw();
    };
    // The browser's own drag ends when a frame comes.
    const follow = (event) => {
      const { left, width } = input.getBoundingClientRect();
      const position = Math.round(((event.clientX - left - 8) / (width - 16)) * max);
      if (position === Number(input.value)) return;
      input.value = position;
      oninput();
    };
    const onpointerdown = () => drag(follow);
    const input = element("input", { type: "range", max, value, oninput, onpointerdown });
    return element("label", {}, "Smoothing", input, shown);
  }

  update({ panels, runs, note, symbols }) {
    Object.assign(this, { runs, symbols });
    const { byName } = this.choices;
    this.shown = panels.map(({ name, ordinary, lines }) => {
      if (!byName.has(name)) byName.set(name, {});
      if (!this.plots.has(name)) this.plots.set(name, new Plot(this, byName.get(name)));
      const panel = { name, ordinary, lines: lines.map((line) => unpacked(line, runs)) };
      return Object.assign(this.plots.get(name), { panel });
    });
    const roots = this.shown.map((plot) => plot.root);
    const { children } = this.plotsBox;
    if (roots.length !== children.length || roots.some((root, n) => root !== children[n])) {
      this.plotsBox.replaceChildren(...roots);
    }
    const events = panels.flatMap(({ lines }) => lines.flatMap((line) => line.events));
    const keys = [...new Set(events.map((each) => each.kind))].map((kind) => {
      const [symbol, colour, name] = symbols[kind];
      return element("span", {}, coloured(symbol, colour), name);
    });
    refill(this.keyBox, keys, element("small", {}, `${note} Drag to zoom.`));
    this.draw();
  }

  draw() {
    for (const plot of this.shown) plot.draw();
    const { hidden } = this.choices;
    const hide = (runs, isHidden) => {
      for (const { label } of runs) isHidden ? hidden.add(label) : hidden.delete(label);
      this.highlighted = null;
      this.draw();
    };
    const highlight = (run) => {
      this.highlighted = run;
      for (const plot of this.shown) plot.highlight(run);
    };
    const buttons = this.runs.map((run) => {
      const isShown = !hidden.has(run.label);
      const content = [coloured(isShown ? "■" : "□", run.colour), run.label];
      return press(`run ${run.label}`, content, () => hide([run], isShown), {
        class: "ddpn-run",
        title: `${isShown ? "Hide" : "Show"} ${run.label}`,
        "aria-pressed": isShown,
        onpointermove: () => highlight(isShown && run),
      });
    });
    this.legendBox.onpointerleave = () => highlight();
    const all = (text, isHidden) => press(text, text, () => hide(this.runs, isHidden));
    const both = buttons.length > 3 ? [all("Show all", false), all("Hide all", true)] : [];
    refill(this.legendBox, this.runs[0].label && buttons, both);
  }
}

function unpacked({ run, gaps, mean, band, ...rest }, runs) {
  const steps = [];
  for (const gap of gaps) steps.push((steps.at(-1) ?? 0) + gap);
  const [values, ...edges] = [mean, ...(band ?? [])].map((each) => each.map(Number));
  return { run: runs[run], steps, mean: values, band: band && edges, ...rest };
}

/** `last` is the last frame's element. If it has been `moved` here, it takes the new values. */
export function render(data, last, moved) {
  const chart = moved ? last.chart : new LogChart(last?.chart.choices);
  chart.update(data);
  return chart.root;
}
