// A pane shows one diagram at a time: the whole graph, or a body or folded block that was opened inside it.
const shortened = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const OPEN_BUTTON_WIDTH = 56;

function drawArrow([fromX, fromY, , height], [toX, toY], curve) {
  const [top, bottom] = [fromY + height / 2, toY - height / 2];
  const points = curve ?? [[fromX, top], [fromX + 160, top + 90], [toX + 160, bottom - 90], [toX, bottom]];
  const [x, y] = points.at(-1);
  const heading = Math.atan2(y - points.at(-2)[1], x - points.at(-2)[0]);
  const barb = (turn) => [x - 7 * Math.cos(heading + turn), y - 7 * Math.sin(heading + turn)];
  const path = `M${points[0]}C${points.slice(1).join(" ")}M${barb(-0.45)}L${x},${y}L${barb(0.45)}`;
  return make("path", { class: curve ? "arrow" : "arrow long", d: path });
}

class Pane {
  followsSelection = true;
  scale = 1;

  constructor({ name, count, diagram }) {
    Object.assign(this, { name, top: diagram, shown: null });
    this.adopt(diagram, null, name);
    this.trail = make("div", { class: "trail" });
    this.canvas = make("div", { class: "canvas", tabindex: -1 });
    const button = (label, text, click) => make("button", { "aria-label": label, title: label, click }, text);
    const bar = make("div", { class: "bar" }, make("h2", {}, name), make("span", {}, count.toLocaleString("en")),
      button("Zoom out", "−", () => this.zoom(this.scale / 1.3)),
      button("Zoom in", "+", () => this.zoom(this.scale * 1.3)),
      button("Fit to the window", "Fit", () => this.fit()));
    this.element = make("section", { class: "pane", "aria-label": name }, bar, this.trail, this.canvas);
    roving(this.canvas, ".box", ["ArrowUp", "ArrowLeft"], ["ArrowDown", "ArrowRight"]);
    this.canvas.addEventListener("keydown", (event) => event.key === "Escape" && this.close());
    this.canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoom(this.scale * Math.exp(-event.deltaY / 300));
    }, { passive: false });
    this.canvas.addEventListener("pointermove", (event) => {
      if (event.buttons === 1 && event.pointerType === "mouse") this.canvas.scrollBy(-event.movementX, -event.movementY);
    });
  }

  adopt(diagram, owner, label) {
    Object.assign(diagram, { owner, label });
    for (const box of diagram.boxes) {
      box.diagram = diagram;
      if (box.family !== "outside") register(box, this, owner);
      for (const [name, body] of box.bodies) this.adopt(body, box, name);
    }
  }

  show(diagram) {
    if (diagram === this.shown) return;
    this.shown = diagram;
    const { places, arrows } = data.layouts[diagram.layout];
    this.drawn = new Map(diagram.boxes.map((box, index) => [box, this.drawBox(box, places[index])]));
    this.arrows = arrows.map(([from, to, curve]) => [drawArrow(places[from], places[to], curve), diagram.boxes[from], diagram.boxes[to]]);
    this.width = Math.max(0, ...places.map(([x, , width]) => x + width / 2)) + 60;
    this.height = Math.max(0, ...places.map(([, y, , height]) => y + height / 2)) + 32;
    this.svg = make("svg", { viewBox: `-30 -16 ${this.width} ${this.height}` }, this.arrows.map(([path]) => path), [...this.drawn.values()]);
    this.canvas.replaceChildren(this.svg);
    this.drawTrail(diagram);
    this.zoom(Math.max(this.scale, 0.6));
    const first = this.canvas.querySelector(".box");
    first?.setAttribute("tabindex", 0);
    first?.scrollIntoView({ block: "nearest", inline: "center" });
    this.canvas.scrollTop = 0;
    this.refresh();
  }

  drawBox(box, [x, y, width, height]) {
    const middle = box.bodies.length ? x - OPEN_BUTTON_WIDTH / 2 + 4 : x;
    const shapes = [
      make("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: box.family === "terminal" ? 20 : 6 }),
      make("text", { x: middle, y: y - 3, class: "title" }, shortened(box.title, 36)),
      make("text", { x: middle, y: y + 13, class: "caption" }, shortened(box.caption, 44))];
    if (box.family === "outside") return make("g", { class: "outside" }, shapes);
    const attributes = { class: `box ${box.family}`, tabindex: -1, role: "button", "aria-label": `${box.title} ${box.caption}` };
    const element = make("g", { ...attributes, click: () => select(box) }, shapes);
    if (box.bodies.length) {
      const open = (event) => {
        event.stopImmediatePropagation();
        event.preventDefault();
        this.open(box.bodies[0][1]).focus();
      };
      const left = x + width / 2 - OPEN_BUTTON_WIDTH;
      element.append(make("g", { class: "open", click: open },
        make("rect", { x: left, y: y - 12, width: OPEN_BUTTON_WIDTH - 8, height: 24, rx: 12 }),
        make("text", { x: left + OPEN_BUTTON_WIDTH / 2 - 4, y: y + 4 }, "Open")));
      element.addEventListener("dblclick", open);
      element.addEventListener("keydown", (event) => event.key === "Enter" && open(event));
    }
    return element;
  }

  // The way back, and a menu of the other bodies of the box that is open.
  drawTrail(diagram) {
    this.trail.hidden = !diagram.owner;
    if (!diagram.owner || diagram.owner === this.trailOwner) {
      if (diagram.owner) this.menu.value = diagram.label;
      return;
    }
    const { title, bodies } = (this.trailOwner = diagram.owner);
    const change = () => this.open(bodies[this.menu.selectedIndex][1]);
    this.menu = make("select", { "aria-label": "The part that is shown", change }, bodies.map(([name]) => make("option", {}, name)));
    this.menu.value = diagram.label;
    const name = make("span", {}, title === diagram.label ? "" : title);
    this.trail.replaceChildren(make("button", { click: () => this.close() }, "← Back"), name, this.menu);
  }

  // Selecting a node inside takes the other panes there too.
  open(diagram) {
    this.show(diagram);
    const first = diagram.boxes.find((box) => box.origins.length) ?? diagram.boxes.find((box) => box.view);
    if (first) select(first);
    return this.drawn.get(first) ?? this.canvas;
  }

  close() {
    if (this.shown.owner) jumpTo(this.shown.owner).focus();
  }

  zoom(scale) {
    const { canvas } = this;
    scale = Math.min(Math.max(scale, 0.005), 3);
    const [middleX, middleY, factor] = [canvas.clientWidth / 2, canvas.clientHeight / 2, scale / this.scale];
    const [left, top] = [(canvas.scrollLeft + middleX) * factor - middleX, (canvas.scrollTop + middleY) * factor - middleY];
    this.scale = scale;
    this.svg.setAttribute("width", this.width * scale);
    this.svg.setAttribute("height", this.height * scale);
    canvas.scrollTo(left, top);
  }

  fit() {
    this.zoom(Math.min((this.canvas.offsetWidth - 2) / this.width, (this.canvas.offsetHeight - 2) / this.height, 1));
  }

  refresh() {
    if (!this.shown) return this.show(this.top);
    for (const [box, element] of this.drawn) mark(element, box);
    for (const [path, ...ends] of this.arrows) path.classList.toggle("selected", ends.includes(state.chosen));
  }

  reveal(box) {
    this.show(box.diagram);
    this.drawn.get(box).scrollIntoView({ block: "center", inline: "center" });
    return this.drawn.get(box);
  }
}
