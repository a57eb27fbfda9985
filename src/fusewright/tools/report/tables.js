// A table nests its rows, or lists them flat while it is sorted or searched. It draws one page of them at a time.
const PAGE_ROWS = 250;
const byName = new Intl.Collator("en", { numeric: true }).compare;

class Table {
  hidesMismatches = true;
  order = null;
  page = 0;

  constructor(table) {
    Object.assign(this, table, { flat: [] });
    this.adopt(this.rows, null, 0);
    this.headers = this.columns.map(([name, isFigure], column) =>
      make("th", { class: isFigure ? "figure" : "", scope: "col" }, make("button", { click: () => this.sortBy(column) }, name)));
    this.body = make("tbody");
    this.position = make("span");
    const turn = (text, step) => make("button", { click: () => this.draw(this.page + step) }, text);
    this.pager = make("p", { class: "pager" }, turn("← Previous", -1), this.position, turn("Next →", 1));
    const grid = make("table", { "aria-label": this.name }, make("thead", {}, make("tr", {}, this.headers)), this.body);
    this.element = make("section", {}, this.heading ? make("h2", {}, this.heading) : "", this.rows.length ? [grid, this.pager] : make("p", {}, "None."));
    roving(this.body, "tr");
  }

  adopt(rows, parent, depth) {
    for (const row of rows) {
      row.depth = depth;
      register(row, this, parent);
      if (row.title) this.flat.push(row);
      this.adopt(row.children ?? [], row, depth + 1);
    }
  }

  details(row) {
    return this.columns.map(([name], column) => [name, row.texts[column]]);
  }

  // Figures sort from the largest and names from A. A second click reverses that, and a third restores the order.
  sortBy(column) {
    const first = this.columns[column][1] ? -1 : 1;
    const { column: old, sign } = this.order ?? {};
    this.order = old !== column ? { column, sign: first } : sign === first ? { column, sign: -first } : null;
    this.headers.forEach((header) => header.removeAttribute("aria-sort"));
    if (this.order) this.headers[column].setAttribute("aria-sort", this.order.sign > 0 ? "ascending" : "descending");
    this.draw(0);
  }

  get isFlat() {
    return Boolean(this.order || state.words.length);
  }

  listed() {
    const open = (rows) => rows.flatMap((row) => (row.children && !row.folded ? [row, ...open(row.children)] : row));
    if (!this.isFlat) return open(this.rows);
    const hits = new Set(state.found);
    const rows = this.flat.filter((row) => !state.words.length || hits.has(row));
    if (!this.order) return rows;
    const { column, sign } = this.order;
    const isEmpty = (row) => (row.texts[column] ? 0 : 1);
    const compare = (a, b) => (this.columns[column][1] ? a.numbers[column] - b.numbers[column] : byName(a.texts[column], b.texts[column]));
    return rows.sort((a, b) => isEmpty(a) - isEmpty(b) || sign * compare(a, b));
  }

  draw(page, rows = this.listed()) {
    this.page = Math.max(Math.min(page, Math.ceil(rows.length / PAGE_ROWS) - 1), 0);
    const start = this.page * PAGE_ROWS;
    this.drawn = new Map(rows.slice(start, start + PAGE_ROWS).map((row) => [row, this.drawRow(row)]));
    this.body.replaceChildren(...this.drawn.values());
    this.body.firstChild?.setAttribute("tabindex", 0);
    this.pager.hidden = rows.length <= PAGE_ROWS;
    this.position.textContent = `Rows ${start + 1} to ${start + this.drawn.size} of ${rows.length}`;
    this.refresh();
  }

  drawRow(row) {
    const cells = row.texts.map((text, column) => make("td", this.columns[column][1] ? { class: "figure" } : {}, text));
    this.columns.forEach(([name], column) => ["result", "type", "layout"].includes(name) && cells[column].classList.add("type"));
    const opens = row.children && !this.isFlat;
    const click = () => {
      if (row.title) select(row);
      if (!opens) return;
      row.folded = !row.folded;
      this.draw(this.page);
      this.drawn.get(row).focus();
    };
    if (!this.isFlat) {
      cells[this.tree].classList.add("tree");
      cells[this.tree].style.setProperty("--depth", row.depth);
    }
    return make("tr", { tabindex: -1, click, ...(opens && { "aria-expanded": !row.folded }) }, cells);
  }

  searched() {
    const query = state.words.join(" ");
    if (query !== this.query) this.draw(0);
    this.query = query;
  }

  refresh() {
    for (const [row, element] of this.drawn ?? []) mark(element, row);
  }

  reveal(row) {
    for (let outer = row.parent; outer; outer = outer.parent) outer.folded = false;
    const rows = this.listed();
    this.draw(Math.floor(rows.indexOf(row) / PAGE_ROWS), rows);
    this.drawn.get(row).scrollIntoView({ block: "center" });
    return this.drawn.get(row);
  }
}
