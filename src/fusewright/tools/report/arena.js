// The memory plan: each value is a rectangle, as wide as its lifetime and as high as its size.
class Arena {
  name = "Arena";

  constructor(arena) {
    this.arena = arena;
    for (const block of arena.blocks) register(block, this, null);
    this.element = make("section", {}, make("h2", {}, arena.heading));
    roving(this.element, ".box", ["ArrowUp", "ArrowLeft"], ["ArrowDown", "ArrowRight"]);
  }

  draw() {
    const { bytes, steps, ticks, bodies, peak, peakLabel, blocks } = this.arena;
    const [left, top, width, height] = [70, 44, 910, 350];
    const x = (step) => left + (width * step) / Math.max(steps, 1);
    const y = (offset) => top + height * (1 - offset / Math.max(bytes, 1));
    const label = (text, x, y, anchor, kind = "") => make("text", { x, y, "text-anchor": anchor, class: kind }, text);
    const band = (kind, first, last) =>
      make("rect", { class: kind, x: x(first), width: Math.max(x(last + 1) - x(first), 1), y: top - 4, height: height + 4 });
    const axes = ticks.flatMap(([offset, text]) =>
      [make("line", { x1: left, x2: left + width, y1: y(offset), y2: y(offset) }), label(text, left - 8, y(offset) + 4, "end")]);
    for (let step = 0; step < steps; step += Math.ceil(steps / 20)) axes.push(label(String(step), x(step + 0.5), top + height + 16, "middle"));
    axes.push(label("kernel", left + width / 2, top + height + 36, "middle"));
    for (const [name, first, last] of bodies) {
      axes.push(band("body", first, last));
      if (x(last + 1) - x(first) > 80) axes.push(label(name, x((first + last + 1) / 2), top - 10, "middle"));
    }
    const anchor = peak < steps / 10 ? "start" : peak > steps * 0.9 ? "end" : "middle";
    const peakMarks = peak === null ? [] : [band("peak", peak, peak), label(peakLabel, x(peak + 0.5), top - 28, anchor, "peak")];
    this.drawn = new Map(blocks.map((block) => {
      const [first, last, offset, size] = block.extent;
      const area = { x: x(first), width: x(last + 1) - x(first), y: y(offset + size), height: Math.max(y(offset) - y(offset + size), 1) };
      const attributes = { class: `box ${block.family}`, tabindex: -1, role: "button", click: () => select(block) };
      return [block, make("g", attributes, make("rect", area), make("title", {}, block.title))];
    }));
    this.drawn.get(blocks[0])?.setAttribute("tabindex", 0);
    this.element.append(make("svg", { class: "arena", viewBox: "0 0 1000 440" }, axes, peakMarks, [...this.drawn.values()]));
  }

  refresh() {
    if (!this.drawn) this.draw();
    for (const [block, element] of this.drawn) mark(element, block);
  }

  reveal(block) {
    this.drawn.get(block).scrollIntoView({ block: "nearest" });
    return this.drawn.get(block);
  }
}
