"use strict";
// Names come from the model, so they reach the page only as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const SVG_TAGS = new Set(["svg", "g", "rect", "text", "path", "line", "title"]);

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}

// An item is anything that can be found and selected: a box, a block of the arena or a row of a table.
const items = [];
const views = [];
let currentView;

function register(element, item, group) {
  const text = [item.title, item.caption, ...item.origins, ...item.details.map((pair) => pair[1])].join("\n");
  const entry = { ...item, element, group, view: views.length, text: text.toLowerCase(), arrows: [] };
  element.addEventListener("click", () => select(entry));
  items.push(entry);
  return entry;
}

function addView(name, element) {
  const position = views.length;
  const tab = make("button", { role: "tab", click: () => showView(position) }, name);
  views.push({ tab, element });
  byId("tabs").append(tab);
  byId("views").append(element);
}

function showView(position) {
  currentView = position;
  views.forEach(({ tab, element }, index) => {
    element.hidden = index !== position;
    tab.setAttribute("aria-selected", index === position);
  });
  search();
}

const reveal = (item) => item.element.scrollIntoView({ block: "center", inline: "center" });

function jumpTo(item) {
  if (item.view !== currentView) showView(item.view);
  select(item);
  reveal(item);
}

function select(chosen) {
  const origins = new Set(chosen.origins);
  const related = items.filter((item) => item.group !== chosen.group && item.origins.some((name) => origins.has(name)));
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  for (const element of [...chosen.arrows, ...[chosen, ...related].map((item) => item.element)]) {
    element.classList.add("selected");
  }
  const entries = [...chosen.details];
  if (origins.size) entries.unshift(["source nodes", chosen.origins.join(", ")]);
  const lines = entries.flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]);
  for (const [group, members] of Map.groupBy(related, (item) => item.group)) {
    if (members[0].view === currentView && members[0].place) reveal(members[0]);
    const links = members.slice(0, 12).map((item) => make("button", { click: () => jumpTo(item) }, item.title));
    const rest = members.length > 12 ? `and ${members.length - 12} more` : "";
    lines.push(make("dt", {}, group), make("dd", {}, links, rest));
  }
  byId("details").replaceChildren(make("h2", {}, chosen.title), make("dl", {}, lines));
}

let matches = [];
let nextMatch = 0;

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  matches = [];
  nextMatch = 0;
  for (const item of items) {
    const hit = words.length > 0 && words.every((word) => item.text.includes(word));
    if (item.element.tagName === "TR") item.element.hidden = words.length > 0 && !hit;
    else item.element.classList.toggle("match", hit);
    if (hit && item.view === currentView) matches.push(item);
  }
  byId("found").value = words.length ? `${matches.length} found` : "";
}

function stepThroughMatches(event) {
  if (event.key !== "Enter" || !matches.length) return;
  byId("found").value = `${nextMatch + 1} of ${matches.length}`;
  jumpTo(matches[nextMatch]);
  nextMatch = (nextMatch + 1) % matches.length;
}

const shortened = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);

function drawBox(box) {
  const { x, y, width, height } = box.place;
  return make("g", { class: `box ${box.family}` },
    make("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: box.family === "terminal" ? 20 : 6 }),
    make("text", { x, y: y - 3 }, shortened(box.title, 36)),
    make("text", { x, y: y + 13 }, shortened(box.caption, 44)));
}

function drawArrow(from, to, curve) {
  const [top, bottom] = [from.y + from.height / 2, to.y - to.height / 2];
  const points = curve ?? [[from.x, top], [from.x + 160, top + 90], [to.x + 160, bottom - 90], [to.x, bottom]];
  const [x, y] = points.at(-1);
  const heading = Math.atan2(y - points.at(-2)[1], x - points.at(-2)[0]);
  const barb = (turn) => [x - 7 * Math.cos(heading + turn), y - 7 * Math.sin(heading + turn)];
  const path = `M${points[0]}C${points.slice(1).join(" ")}M${barb(-0.45)}L${x},${y}L${barb(0.45)}`;
  return make("path", { class: curve ? "arrow" : "arrow long", d: path });
}

function drawPane({ name, boxes, arrows }) {
  const canvas = make("div", { class: "canvas", tabindex: 0 });
  const count = boxes.filter((box) => box.family !== "terminal").length;
  const bar = make("div", { class: "bar" }, make("h2", {}, name), make("span", {}, String(count)));
  const pane = make("section", { class: "pane" }, bar, canvas);
  if (!arrows) {
    canvas.append(drawTable({ heading: "Too large to draw", columns: ["op", "source nodes", "result"], figures: [],
      rows: boxes.map((box) => ({ ...box, cells: [box.title, box.origins.join(", "), box.caption] })) }, name));
    return pane;
  }
  const entries = boxes.map((box) => register(drawBox(box), box, name));
  const paths = arrows.map(([from, to, curve]) => {
    const path = drawArrow(boxes[from].place, boxes[to].place, curve);
    entries[from].arrows.push(path);
    entries[to].arrows.push(path);
    return path;
  });
  const width = Math.max(0, ...boxes.map(({ place }) => place.x + place.width / 2)) + 60;
  const height = Math.max(0, ...boxes.map(({ place }) => place.y + place.height / 2)) + 32;
  const svg = make("svg", { viewBox: `-30 -16 ${width} ${height}`, width, height }, paths, entries.map((entry) => entry.element));
  canvas.append(svg);
  navigable(canvas, svg, bar);
  return pane;
}

// The canvas scrolls by itself. This adds dragging, and zooming about its centre.
function navigable(canvas, svg, bar) {
  const { width, height } = svg.viewBox.baseVal;
  let scale = 1;
  function zoom(factor) {
    factor = Math.min(Math.max(scale * factor, 0.05), 3) / scale;
    const [middleX, middleY] = [canvas.clientWidth / 2, canvas.clientHeight / 2];
    const [left, top] = [(canvas.scrollLeft + middleX) * factor - middleX, (canvas.scrollTop + middleY) * factor - middleY];
    scale *= factor;
    svg.setAttribute("width", width * scale);
    svg.setAttribute("height", height * scale);
    canvas.scrollTo(left, top);
  }
  bar.append(
    make("button", { "aria-label": "Zoom out", click: () => zoom(1 / 1.3) }, "−"),
    make("button", { "aria-label": "Zoom in", click: () => zoom(1.3) }, "+"));
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 300));
  }, { passive: false });
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons === 1 && event.pointerType === "mouse") canvas.scrollBy(-event.movementX, -event.movementY);
  });
}

function drawTable({ heading, columns, figures, rows }, group) {
  const cell = (tag) => (text, column) => make(tag, figures.includes(columns[column]) ? { class: "figure" } : {}, text);
  const lines = rows.map(({ cells, origins, title }) => {
    const item = { title, caption: "", origins, details: columns.map((column, index) => [column, cells[index]]) };
    return register(make("tr", {}, cells.map(cell("td"))), item, group).element;
  });
  const table = make("table", {}, make("thead", {}, make("tr", {}, columns.map(cell("th")))), make("tbody", {}, lines));
  return make("div", {}, heading ? make("h2", {}, heading) : "", lines.length ? table : make("p", {}, "None."));
}

function drawArena({ heading, bytes, steps, ticks, blocks }) {
  const [left, top, width, height] = [70, 10, 910, 480];
  const x = (step) => left + (width * step) / Math.max(steps, 1);
  const y = (offset) => top + height * (1 - offset / Math.max(bytes, 1));
  const rules = ticks.flatMap(([offset, label]) => [
    make("line", { x1: left, x2: left + width, y1: y(offset), y2: y(offset) }),
    make("text", { x: left - 8, y: y(offset) + 4, "text-anchor": "end" }, label)]);
  for (let step = 0; step < steps; step += Math.ceil(steps / 20)) {
    rules.push(make("text", { x: x(step + 0.5), y: top + height + 16, "text-anchor": "middle" }, String(step)));
  }
  rules.push(make("text", { x: left + width / 2, y: top + height + 36, "text-anchor": "middle" }, "kernel"));
  const shapes = blocks.map((block) => {
    const [upper, lower] = [y(block.offset + block.bytes), y(block.offset)];
    const area = { x: x(block.first), width: x(block.last + 1) - x(block.first), y: upper, height: Math.max(lower - upper, 1) };
    const element = make("g", { class: `box ${block.family}` }, make("rect", area), make("title", {}, block.title));
    return register(element, block, "Arena").element;
  });
  return [make("h2", {}, heading), make("svg", { class: "arena", viewBox: "0 0 1000 540" }, rules, shapes)];
}

byId("facts").append(...data.facts.map(([name, text]) => make("div", {}, make("dt", {}, name), make("dd", {}, text))));
byId("notes").append(...data.notes.map((note) => make("p", {}, note)));
byId("details").append("Click anything to see its details, and what stands for it at the other stages.");
addView("Graphs", make("div", { class: "diagrams" }, data.diagrams.map(drawPane)));
for (const [name, tables] of Map.groupBy(data.tables, (table) => table.name)) {
  const drawn = tables.map((table) => drawTable(table, tables.length > 1 ? table.heading : `${name} table`));
  addView(name, make("div", { class: "sheet" }, drawn));
}
if (data.arena) addView("Arena", make("div", { class: "sheet" }, drawArena(data.arena)));
showView(0);
for (const pane of document.querySelectorAll(".pane")) {
  const [canvas, first] = [pane.querySelector(".canvas"), pane.querySelector(".box")];
  if (first) canvas.scrollLeft = first.getBBox().x + first.getBBox().width / 2 + 30 - canvas.clientWidth / 2;
}
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", stepThroughMatches);
