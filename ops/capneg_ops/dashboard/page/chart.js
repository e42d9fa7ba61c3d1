// One card: a headline figure, and its lines over time. Point at it, or use the arrow keys.

import { el, show, svg } from "./dom.js";
import { clock, day } from "./format.js";

const HEIGHT = 92;
const TOP = 16;

/** The least of 1, 2, 3 or 5 times a power of ten that the value fits under. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 5, 10].map((each) => each * power).find((each) => each >= value);
}

/** The runs of neighbouring points that have a value. A gap is never drawn across. */
function runs(points, key) {
  const found = [[]];
  points.forEach((point, index) => {
    if (point?.[key] == null) found.push([]);
    else found.at(-1).push([index, point[key]]);
  });
  return found.filter((run) => run.length);
}

export class Chart {
  #spec;
  #traffic = null;
  #outages = [];
  #cursor = null;
  #head = el("div.head");
  #plot = el("div.plot", { tabindex: 0, role: "img" });
  #axis = el("div.axis");

  /** `lines` has a [key, tone] for each line, the top one last; `caption` gives a few words. */
  constructor(spec) {
    this.#spec = spec;
    const parts = [el("h2", spec.title), this.#head, this.#plot, this.#axis];
    this.node = el("article.card.chart", { id: spec.id }, parts);
    const plot = this.#plot;
    plot.addEventListener("pointermove", (event) => {
      const { left, width } = plot.getBoundingClientRect();
      this.#point(Math.round(((event.clientX - left) / width) * this.#last));
    });
    plot.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) this.#point(this.#cursor === null ? this.#last : this.#cursor + move);
    });
    for (const name of ["pointerleave", "blur"]) plot.addEventListener(name, () => this.#point(null));
    new ResizeObserver(() => this.#draw()).observe(plot);
  }

  update(traffic, outages) {
    this.#outages = outages;
    this.#traffic = traffic;
    this.#draw();
  }

  get #last() {
    return (this.#traffic?.points.length ?? 1) - 1;
  }

  #point(index) {
    this.#cursor = index === null ? null : Math.max(0, Math.min(this.#last, index));
    this.#draw();
  }

  #draw() {
    if (!this.#traffic) return;
    const { title, lines, spell, caption, silence, ceiling } = this.#spec;
    const { points, total, start, step } = this.#traffic;
    const cursor = this.#cursor;
    const isHeard = points.some(Boolean);
    const shown = cursor !== null ? points[cursor] : isHeard ? total : null;
    const [main] = lines.findLast(([, tone]) => tone !== "bad");
    const begin = start + cursor * step;
    const isDown = cursor !== null && this.#outages.some(({ from, until }) => from < begin + step && until > begin);
    const headline = spell(shown?.[main]);
    const words = [
      shown?.negotiations > 0 && caption(shown),
      isDown ? el("span.key.bad", "outage") : !shown && "no figures",
    ];
    show(this.#head, el("strong.figure", headline), el("span.caption", words));

    const values = lines.flatMap(([key]) => points.map((point) => point?.[key] ?? 0));
    const hasData = ceiling ? runs(points, lines[0][0]).length > 0 : values.some(Boolean);
    const most = ceiling ?? (hasData ? roundUp(Math.max(...values)) : 1);
    const width = this.#plot.clientWidth;
    const x = (index) => (2 + (index / this.#last) * (width - 4)).toFixed(1);
    const y = (value) => (HEIGHT - 2 - (value / most) * (HEIGHT - 2 - TOP)).toFixed(1);
    const rule = (value) => svg("path", { class: "rule", d: `M0 ${y(value)}H${width}` });
    const drawn = lines.map(([key, tone]) =>
      runs(points, key).map((run) => {
        if (["bad", "warn"].includes(tone) && !run.some(([, value]) => value)) return null;
        const d = `M${run.map(([index, value]) => `${x(index)} ${y(value)}`).join("L")}`;
        const floor = `V${y(0)}H${x(run[0][0])}Z`;
        return [
          key === main && svg("path", { class: `area ${tone}`, d: d + floor }),
          svg("path", { class: `line ${tone}${run.length > 1 ? "" : " dot"}`, d: `${d}h0` }),
        ];
      }),
    );
    const content = hasData
      ? [rule(most), rule(most / 2), svg("text", { x: 0, y: TOP - 5 }, spell(most)), drawn]
      : svg("text", { x: width / 2, y: HEIGHT / 2 + 4, "text-anchor": "middle" }, isHeard && silence);
    const bands = this.#outages.map(({ from, until }) => {
      const [left, right] = [from, until].map((time) => +x(Math.min(this.#last, (time - start) / step)));
      // Wide enough to see, however short it was.
      const size = Math.max(2, right - left);
      return svg("rect", { class: "outage", x: right - size, y: TOP, width: size, height: y(0) - TOP });
    });
    const marker = cursor !== null && svg("path", { class: "cursor", d: `M${x(cursor)} ${TOP}V${y(0)}` });
    show(this.#plot, svg("svg", { width, height: HEIGHT }, bands, rule(0), content, marker));
    this.#plot.setAttribute("aria-label", `${title} over time: ${headline}`);

    const at = (index) => {
      const time = start + index * step;
      const isDated = this.#last * step >= 86400 || day(time) !== day(start + this.#last * step);
      return `${isDated ? `${day(time)} ` : ""}${clock(time).slice(0, step < 60 ? 8 : 5)}`;
    };
    const pointed = cursor !== null && el("strong", at(cursor));
    show(this.#axis, el("span", at(0)), pointed, el("span", "now"));
  }
}
