// Drawing, with no knowledge of profiles. Text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const closest = (list, distance) => list.reduce((a, b) => (Math.abs(distance(b)) < Math.abs(distance(a)) ? b : a));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function shape(parent, tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function painted(className, background) {
  const box = element("i", className);
  box.style.background = background;
  return box;
}

// `describe` gets the pointer's place as shares of the node's width and height.
function explainOnHover(node, describe) {
  const tip = byId("tip");
  node.onpointermove = node.onpointerdown = ({ clientX: x, clientY: y }) => {
    const box = node.getBoundingClientRect();
    const within = (offset, size) => Math.min(0.9999, Math.max(0, offset / size));
    tip.textContent = describe(within(x - box.left, box.width), within(y - box.top, box.height));
    tip.hidden = tip.textContent === "";
    tip.style.left = `${Math.max(4, Math.min(x + 12, document.body.clientWidth - tip.offsetWidth - 4))}px`;
    tip.style.top = `${y - tip.offsetHeight - 10}px`;
  };
  node.onpointerleave = (event) => (tip.hidden = event.pointerType !== "touch");
  node.onpointercancel = () => (tip.hidden = true);
}
addEventListener("pointerdown", () => (byId("tip").hidden = true), { capture: true });

// An axis from 0 to `most`, or with `toTick` to the next tick, with about four round ticks.
function linearAxis(most, label, toTick = false) {
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const step = power * [1, 2, 5, 10].find((factor) => most / (factor * power) <= 5.5);
  const end = toTick ? Math.ceil(most / step) * step : most;
  const ticks = Array.from({ length: Math.floor(end / step + 1e-9) + 1 }, (_, i) => +(i * step).toPrecision(6));
  return { ticks, label, place: (value) => value / end };
}

// An axis of ratios that holds `least` and `most`, with ticks at 1, 2 and 5, or over a wide range at 1 and 3.
function logAxis(least, most, label) {
  const factors = most / least > 40 ? [1, 3] : [1, 2, 5];
  const all = Array.from({ length: 14 }, (_, i) => factors.map((factor) => +`${factor}e${i - 6}`)).flat();
  const ticks = all.slice(all.findLastIndex((tick) => tick < least), all.findIndex((tick) => tick > most) + 1);
  return { ticks, label, place: (value) => Math.log(value / ticks[0]) / Math.log(ticks.at(-1) / ticks[0]) };
}

// An empty plot that fills `holder`'s width, under a legend of [colour, label] pairs.
class Plot {
  constructor(holder, { title, legend, x, y, xTitle }) {
    const width = holder.clientWidth, height = 226, left = 40, top = 20, right = 12, bottom = 40;
    const entries = legend.map(([colour, label]) => element("span", "", painted("swatch", css(colour)), label));
    holder.replaceChildren(element("div", "legend", ...entries));
    this.svg = shape(holder, "svg", { width, height, role: "img", "aria-label": title });
    this.area = { x: left, y: top, width: width - left - right, height: height - top - bottom };
    this.x = (value) => left + x.place(value) * this.area.width;
    this.y = (value) => top + (1 - y.place(value)) * this.area.height;
    const write = (text, anchor, place) => shape(this.svg, "text", { ...place, "text-anchor": anchor }, text);
    for (const tick of y.ticks) {
      shape(this.svg, "line", { class: "grid", x1: left, x2: width - right, y1: this.y(tick), y2: this.y(tick) });
      write(y.label(tick), "end", { x: left - 7, y: this.y(tick) + 4 });
    }
    for (const tick of x.ticks) write(x.label(tick), "middle", { x: this.x(tick), y: height - 23 });
    write(xTitle, "middle", { x: left + this.area.width / 2, y: height - 3 });
  }

  line(values, colour, { width = 2.5, dashed = false, filled = false } = {}) {
    const points = values.map(([x, y]) => `${this.x(x)},${this.y(y)}`).join(" ");
    const [first, last] = [values[0], values.at(-1)].map(([x]) => `${this.x(x)},${this.area.y + this.area.height}`);
    if (filled) shape(this.svg, "polygon", { points: `${first} ${points} ${last}`, fill: css(colour), opacity: 0.1 });
    const stroke = { stroke: css(colour), "stroke-width": width, "stroke-dasharray": dashed ? "3 5" : "none" };
    shape(this.svg, "polyline", { class: "curve", points, ...stroke });
  }

  // One with a label is larger.
  dot(x, y, colour, label = "") {
    const cx = this.x(x), cy = this.y(y), anchor = cx < this.area.x + 30 ? "start" : "end";
    shape(this.svg, "circle", { class: "dot", cx, cy, r: label ? 6 : 4.5, fill: css(colour) });
    shape(this.svg, "text", { class: "value", x: cx, y: cy - 12, "text-anchor": anchor }, label);
  }

  box(x0, x1, y0, y1, colour) {
    const x = this.x(x0), y = this.y(y1);
    shape(this.svg, "rect", { x, y, width: this.x(x1) - x, height: this.y(y0) - y, fill: css(colour) });
  }

  explain(describe) {
    explainOnHover(shape(this.svg, "rect", { ...this.area, fill: "transparent" }), describe);
  }
}

// 256 colours along the stops of a CSS variable.
function palette(name) {
  const stops = css(name).split(" ").map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  return Array.from({ length: 256 }, (_, level) => {
    const along = (level / 255.01) * (stops.length - 1), first = Math.floor(along);
    return `rgb(${stops[first].map((from, c) => Math.round(from + (stops[first + 1][c] - from) * (along - first)))})`;
  });
}

// Strips of cells, one above the other. `colourOf` may give null for an empty cell.
function paintStrips(canvas, lengths, height, colourOf) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  const extent = (index, count, size) => {
    const [start, end] = [index, index + 1].map((edge) => Math.round((edge * size) / count));
    return [start, end - start - (size / count >= 7 * devicePixelRatio ? Math.round(devicePixelRatio) : 0)];
  };
  lengths.forEach((length, strip) => {
    const [top, tall] = extent(strip, lengths.length, canvas.height);
    for (let cell = 0; cell < length; ++cell) {
      const colour = colourOf(strip, cell), [left, wide] = extent(cell, length, canvas.width);
      if (colour === null) continue;
      context.fillStyle = colour;
      context.fillRect(left, top, wide, tall);
    }
  });
}
