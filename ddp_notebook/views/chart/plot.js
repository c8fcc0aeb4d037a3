import { element, refill } from "../interactive/dom.js";
import { Axis, extent, number, smoothed } from "./axes.js";

const [TOP, RIGHT, BOTTOM] = [10, 14, 24];
const LISTED = 8;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat());
  return made;
}

/** A button that acts as it goes down, since a frame may replace it before it comes up. */
export function press(key, content, act, attributes) {
  const onpointerdown = (event) => event.button === 0 && act();
  const onclick = (event) => event.detail === 0 && act();
  const own = { type: "button", "data-key": key, onpointerdown, onclick };
  return element("button", { ...own, ...attributes }, content);
}

/** Follow the pointer until it comes up. Its capture would end with the next frame. */
export function drag(move, end) {
  const dragging = new AbortController();
  const { signal } = dragging;
  const stop = () => {
    dragging.abort();
    end?.();
  };
  addEventListener("pointermove", move, { signal });
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, stop, { signal });
}

export function coloured(text, colour) {
  return element("span", { class: "ddpn-symbol", style: `color:${colour}` }, text);
}

/** One name's lines. `own` has its scale and zoom, and `chart.choices` what all names share. */
export class Plot {
  constructor(chart, own) {
    Object.assign(this, { chart, own, svg: shape("svg", { role: "img" }) });
    this.head = element("div", { class: "ddpn-head" });
    this.tip = element("div", { class: "ddpn-tip", hidden: "" });
    this.notes = element("div", { class: "ddpn-notes" });
    this.cursor = shape("g", {});
    const onpointermove = (event) => this.point(event);
    const onpointerleave = () => this.point();
    const onpointerdown = (event) => event.button === 0 && this.select(event);
    const ondblclick = () => this.choose({ zoom: null });
    const events = { onpointermove, onpointerleave, onpointerdown, ondblclick };
    this.pane = element("div", { class: "ddpn-pane", ...events }, this.svg, this.tip);
    this.root = element("section", {}, this.head, this.pane, this.notes);
    const resized = () => this.pane.clientWidth !== this.width && this.draw();
    new ResizeObserver(() => requestAnimationFrame(resized)).observe(this.pane);
  }

  choose(changes) {
    Object.assign(this.own, changes);
    this.draw();
  }

  draw() {
    this.width = this.pane.clientWidth;
    if (!this.width) return;
    const { panel, own, width } = this;
    const { hidden, smoothing } = this.chart.choices;
    const [least, most] = panel.ordinary ?? [-1e308, 1e308];
    const ordinary = (value) => value >= least && value <= most;
    this.lines = panel.lines.filter((line) => !hidden.has(line.run.label));
    for (const line of this.lines) line.shown = smoothed(line, smoothing, ordinary);
    this.events = this.lines.flatMap((line) => line.events.map((each) => ({ ...each, line })));
    const ends = this.lines.flatMap(({ steps }) => [steps[0], steps.at(-1)]);
    const all = extent([...ends, ...this.events.map((each) => each.step)]) ?? [0, 1];
    const [from, to] = own.zoom ? [own.zoom[0], own.zoom[1] ?? Math.max(all[1], own.zoom[0])] : all;
    const banded = this.lines.length <= LISTED && !smoothing;
    const values = this.lines
      .flatMap((line) => [line.mean, ...((banded && line.band) || [])].map((v) => [line, v]))
      .flatMap(([{ steps }, v]) => v.filter((_, n) => steps[n] >= from && steps[n] <= to))
      .filter((value) => Number.isFinite(value) && !(own.log && value <= 0));
    const range = (!own.outliers && extent(values.filter(ordinary))) || extent(values) || [1, 1];
    const height = Math.round(Math.max(190, Math.min(300, width * 0.45)));
    const bottom = height - BOTTOM;
    const y = new Axis(range, [bottom, TOP], { log: own.log, room: 0.07 });
    const yTicks = y.ticks(28);
    const left = Math.max(40, 12 + 6.5 * Math.max(0, ...yTicks.map(([, text]) => text.length)));
    const x = new Axis([from, to], [left, width - RIGHT], { whole: true, room: 0.01 });
    Object.assign(this, { x, y });
    const box = { x: left, y: TOP, width: Math.max(1, x.last - left), height: bottom - TOP };
    const rule = (d, attributes) => shape("path", { d, class: "ddpn-grid", ...attributes });
    const axes = [
      rule(`M${left} ${bottom}H${x.last}`, { class: "ddpn-axis" }),
      ...yTicks.flatMap(([value, text]) => [
        rule(`M${left} ${y.pixel(value)}H${x.last}`),
        shape("text", { x: left - 6, y: y.pixel(value) + 4, class: "ddpn-y" }, text),
      ]),
      ...x
        .ticks(60)
        .flatMap(([value, text]) => [
          rule(`M${x.pixel(value)} ${TOP}V${bottom + 4}`),
          shape("text", { x: x.pixel(value), y: bottom + 18, class: "ddpn-x" }, text),
        ]),
    ];
    // An inner svg clips its content.
    const curves = this.lines.map((line) => this.curve(line, banded));
    const clipped = shape("svg", { ...box, viewBox: Object.values(box).join(" ") }, curves);
    const inView = this.events.filter(({ step }) => step >= from && step <= to);
    const marks = inView.flatMap(({ kind, step }) => {
      const [symbol, colour] = this.chart.symbols[kind];
      const d = `M${x.pixel(step)} ${TOP}V${bottom}`;
      const place = { x: x.pixel(step), y: bottom + 3, fill: colour, "data-event": kind };
      const line = kind === "save" ? [] : [rule(d, { class: "ddpn-event", stroke: colour })];
      return [...line, shape("text", place, symbol)];
    });
    const lost = this.lines.map((line) => [line, this.offScale(line, from, to)]);
    const symbols = lost.flatMap(([{ run }, own]) =>
      own.map(({ symbol, step }) => {
        const place = { x: x.pixel(step), y: symbol === "▼" ? bottom : TOP + 3, fill: run.colour };
        return shape("text", place, symbol);
      }),
    );
    this.svg.setAttribute("height", height);
    this.svg.setAttribute("aria-label", panel.name);
    this.svg.replaceChildren(...axes, clipped, ...marks, ...symbols, this.cursor);
    this.drawHead();
    this.drawNotes(lost.filter(([, own]) => own.length));
    this.hover();
  }

  curve(line, banded) {
    const { steps, mean, shown, band, run } = line;
    const at = (n, v) => `${this.x.pixel(steps[n]).toFixed(1)} ${this.y.pixel(v[n]).toFixed(1)}`;
    const finite = [...mean.keys()].filter((n) => Number.isFinite(mean[n]));
    // A run that swings from above the scale to below it would cover the others.
    const swings = (n) => this.side(mean[n - 1]) * this.side(mean[n]) < 0;
    const move = (n) => (Number.isFinite(mean[n - 1]) && !swings(n) ? "L" : "M");
    const path = (v) => finite.map((n) => move(n) + at(n, v)).join("");
    const parts = [];
    if (banded && band && finite.length) {
      const [low, high] = band.map((v) => finite.map((n) => at(n, v)));
      parts.push(["band", `M${[...high, ...low.reverse()].join("L")}Z`]);
    }
    if (this.chart.choices.smoothing) parts.push(["raw", path(mean)]);
    const few = this.lines.length <= LISTED && steps.length < 30;
    const dots = finite.filter((n) => few || (move(n) === "M" && !Number.isFinite(mean[n + 1])));
    parts.push(["line", path(shown)], ["dots", dots.map((n) => `M${at(n, shown)}h0`).join("")]);
    const paths = parts.map(([kind, d]) => shape("path", { class: `ddpn-${kind}`, d }));
    line.group = shape("g", { style: `color:${run.colour}`, "data-run": run.label }, paths);
    return line.group;
  }

  /** 1 above the scale, -1 below it, and otherwise 0. */
  side(value) {
    const pixel = this.y.pixel(value);
    return Number(pixel < TOP) - Number(pixel > this.y.first);
  }

  /** For each stretch that the scale does not show, where each symbol first applies. */
  offScale({ steps, mean }, from, to) {
    const [found, stretch] = [[], new Map()];
    mean.forEach((value, n) => {
      const symbol = Number.isFinite(value) ? ["▼", "", "▲"][this.side(value) + 1] : "✕";
      if (!symbol || steps[n] < from || steps[n] > to) stretch.clear();
      else if (!stretch.has(symbol)) {
        found.push({ symbol, step: steps[n], value });
        stretch.set(symbol, found.at(-1));
      } else if (symbol !== "✕" && Math.abs(value) > Math.abs(stretch.get(symbol).value)) {
        stretch.get(symbol).value = value;
      }
    });
    return found;
  }

  drawHead() {
    const { panel, own } = this;
    const toggle = (key, text, title) => {
      const attributes = { "aria-pressed": Boolean(own[key]), title };
      return press(panel.name + key, text, () => this.choose({ [key]: !own[key] }), attributes);
    };
    refill(
      this.head,
      element("b", { title: panel.name }, panel.name),
      element("span", {}, this.lines.length === 1 && number(this.lines[0].mean.at(-1))),
      own.zoom && press("zoom", "Reset zoom", () => this.choose({ zoom: null })),
      panel.ordinary && toggle("outliers", "Outliers", "Fit the scale to every value"),
      toggle("log", "Log", "Use a log scale"),
    );
  }

  drawNotes(lost) {
    const notes = lost.slice(0, 3).map(([{ run }, own]) => {
      const worst = own.reduce((a, b) => (Math.abs(b.value) > Math.abs(a.value) ? b : a));
      const { symbol, step, value } = own.find((each) => each.symbol === "✕") ?? worst;
      const where = symbol === "✕" ? ` at step ${number(step, 15, 1)}` : ", off the scale";
      const what = `${symbol === "✕" ? "is" : "reaches"} ${number(value, 3)}${where}`;
      const text = `${run.label || this.panel.name} ${what}`;
      return element("span", {}, coloured(symbol, run.colour), text);
    });
    refill(this.notes, notes, lost.length > 3 && `and ${lost.length - 3} more`);
  }

  /** Dim every run but this one. */
  highlight(run) {
    for (const line of this.lines ?? []) {
      line.group.classList.toggle("ddpn-dim", Boolean(run) && line.run.label !== run.label);
    }
  }

  place(event) {
    const { left, top } = this.pane.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  point(event) {
    this.pointer = event && this.place(event);
    if (this.x) this.hover();
  }

  /** Zoom to the steps that are dragged over. A range that takes in the end grows with the run. */
  select(event) {
    const within = (e) => Math.max(this.x.first, Math.min(this.x.last, this.place(e)[0]));
    this.selection = [within(event), within(event)];
    const move = (moved) => {
      this.selection[1] = within(moved);
      this.hover();
    };
    drag(move, () => {
      const [a, b] = extent(this.selection);
      const [from, to] = [this.x.value(a), this.x.value(b)];
      const grows = b === this.x.last && !this.own.zoom?.[1];
      this.selection = null;
      if (b - a > 5 && to - from >= 1) this.choose({ zoom: [from, grows ? null : to] });
    });
  }

  hover() {
    const { x, y, pointer, selection } = this;
    this.cursor.replaceChildren();
    this.tip.hidden = true;
    this.highlight(this.chart.highlighted);
    if (selection && selection[0] !== selection[1]) {
      const [a, b] = extent(selection);
      const d = `M${a} ${TOP}H${b}V${y.first}H${a}Z`;
      this.cursor.append(shape("path", { d, class: "ddpn-selection" }));
      return;
    }
    if (!pointer || pointer[0] < x.first || pointer[0] > x.last + RIGHT) return;
    const away = (step) => Math.abs(x.pixel(step) - pointer[0]);
    const points = this.lines.map((line) => {
      const n = line.steps.reduce((b, step, m) => (away(step) < away(line.steps[b]) ? m : b), 0);
      const level = Number.isFinite(line.mean[n]) ? y.pixel(line.shown[n]) : TOP;
      const [step, top] = [line.steps[n], Math.max(TOP, Math.min(y.first, level))];
      return { line, n, step, top, far: Math.hypot(away(step), top - pointer[1]) };
    });
    const near = points.sort((a, b) => a.far - b.far).slice(0, LISTED);
    if (!near.length) return;
    const [{ step, line: nearest }] = near;
    if (points.length > LISTED) this.highlight(nearest.run);
    const d = `M${x.pixel(step)} ${TOP}V${y.first}`;
    this.cursor.append(shape("path", { d, class: "ddpn-axis" }));
    const rows = near.sort((a, b) => a.top - b.top);
    for (const { line, step, top } of rows) {
      const circle = { cx: x.pixel(step), cy: top, r: 3.5, fill: line.run.colour };
      if (circle.cx >= x.first && circle.cx <= x.last) this.cursor.append(shape("circle", circle));
    }
    const events = this.events.filter((each) => away(each.step) < 7).slice(0, 4);
    refill(
      this.tip,
      element("b", {}, `Step ${number(step, 15, 1)}`),
      rows.map((point) => this.row(point, step, rows.length > 1 && point.line === nearest)),
      points.length > LISTED && `The nearest ${LISTED} of ${points.length} runs`,
      events.map(({ kind, text, step }) => {
        const [symbol, colour] = this.chart.symbols[kind];
        const words = `${text}, after step ${number(step, 15, 1)}`;
        return element("div", {}, coloured(symbol, colour), words);
      }),
    );
    this.tip.hidden = false;
    const { offsetWidth } = this.tip;
    const side = pointer[0] > this.width / 2 ? pointer[0] - 14 - offsetWidth : pointer[0] + 14;
    this.tip.style.left = `${Math.max(0, Math.min(this.width - offsetWidth, side))}px`;
  }

  row({ line, n, step }, heading, isNearest) {
    const { run, mean, shown, band, per, steps } = line;
    const more = [
      step !== heading && `at ${number(step, 15, 1)}`,
      this.chart.choices.smoothing > 0 && `smoothed ${number(shown[n])}`,
      band && this.lines.length < 4 && `ranks ${number(band[0][n])} to ${number(band[1][n])}`,
      per > 1 && n > 0 && n < steps.length - 1 && "averaged",
    ];
    return element(
      "div",
      { class: isNearest ? "ddpn-nearest" : undefined },
      coloured("●", run.colour),
      run.label && `${run.label} `,
      element("b", {}, number(mean[n], 5)),
      element("small", {}, ` ${more.filter(Boolean).join(", ")}`),
    );
  }
}
