// Draws the lanes of every workspace, zooms, and follows new work. All text goes in as text.

/**
 * @typedef {{id: string | null, from: number, to: number, label: string, steps: number, paths: number, deleted: number,
 *   is_large_deletion: boolean, is_outside: boolean, is_restore: boolean}} Block
 * @typedef {{kind: string, at: number, label: string, step: string | null}} TimelineMarker
 * @typedef {{actor: string, session: string | null, blocks: Block[], marks: TimelineMarker[]}} Lane
 * @typedef {{start: number, lanes: Lane[], more_lanes: number, checkpoints: TimelineMarker[], gaps: {from: number, to: number, cause: string}[]}} Lanes
 * @typedef {{used: number, quota: number | null, store: string, warnings: string[],
 *   backups: {target: string, time: string | null, current: boolean, incomplete: boolean,
 *   error: string | null}[]}} Status
 * @typedef {{name: string, query: string, state: string, next: string | null, trouble: string | null, status: Status | null, timeline: Lanes}} Workspace
 * @typedef {{now: number, from: number, to: number, version: number, is_partial: boolean, workspaces: Workspace[]}} Overview
 */

const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
const [LEAST_SPAN, MOST_SPAN, POLL] = [SECOND, 400 * DAY, 1500];
const TICKS = [
  100,
  250,
  500,
  ...[1, 2, 5, 15, 30].flatMap((n) => [n * SECOND, n * MINUTE]),
  ...[1, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 7, 30, 90].map((n) => n * DAY),
].sort((a, b) => a - b);
/** @type {Record<string, string>} */
const STATES = {
  mounted: "Recording",
  unmounted: "Not recording",
  dead: "Not recording: its daemon has died",
  missing: "Moved or deleted",
};

/** The browser's own parser would mangle a file name that is not UTF-8. */
export function withParameter(
  /** @type {string} */ address,
  /** @type {string} */ name,
  /** @type {string | null} */ value,
) {
  const [page, query = ""] = address.split("?");
  const pairs = query.split("&").filter((pair) => pair && !pair.startsWith(`${name}=`));
  if (value !== null) pairs.push(`${name}=${encodeURIComponent(value)}`);
  return pairs.length ? `${page}?${pairs.join("&")}` : (page ?? "");
}

export function parameter(/** @type {string} */ name) {
  return new URLSearchParams(location.search).get(name);
}

export function setParameter(/** @type {string} */ name, /** @type {string | null} */ value) {
  history.replaceState(null, "", withParameter(location.href, name, value));
}

export function formatTime(/** @type {number} */ time) {
  const date = new Date(time);
  const day =
    date.toDateString() === new Date().toDateString()
      ? ""
      : `${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })}, `;
  return day + date.toLocaleTimeString(undefined, { hourCycle: "h23" });
}

function age(/** @type {number} */ span) {
  const [unit, name] =
    span >= DAY ? [DAY, "d"] : span >= HOUR ? [HOUR, "h"] : span >= MINUTE ? [MINUTE, "min"] : [SECOND, "s"];
  return `${Math.round(span / unit)} ${name}`;
}

function count(/** @type {number} */ number, /** @type {string} */ noun) {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function byId(/** @type {string} */ id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

export class Timeline {
  /** @type {Overview | null} */
  data = null;
  from = 0;
  to = 1;
  requests = 0;
  timer = 0;
  /** A span is being dragged out, so its lane must stay. */
  isChoosing = false;
  /** What the lanes were drawn from. They are left alone while that holds, so that hover and focus stay. */
  drawn = "";

  /**
   * @param {(address: string) => unknown} visit
   * @param {() => void} onNews
   * @param {(isDown: boolean) => void} onContact
   */
  constructor(visit, onNews, onContact) {
    this.visit = visit;
    this.onNews = onNews;
    this.onContact = onContact;
    const section = byId("timeline");
    section.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    section.addEventListener("pointerdown", (event) => this.onPress(event));
    for (const button of section.querySelectorAll("button")) {
      const { span, zoom } = button.dataset;
      button.onclick = () =>
        zoom ? this.zoom(Number(zoom)) : this.show(span === "fit" ? null : String(Number(span) * SECOND));
    }
    document.addEventListener("visibilitychange", () => this.follow(true));
    addEventListener("resize", () => this.askSoon(100));
  }

  /** The address has `t=FROM_TO`, or `t=LENGTH` for a span that ends now. Without, the server chooses. */
  wanted() {
    const [first, second] = (parameter("t") ?? "").split("_").map(Number);
    const now = this.data?.now ?? Date.now();
    return !first ? null : second ? [first, second] : [now - first * 0.97, now + first * 0.03];
  }

  /** @param {string | null} span */
  show(span) {
    setParameter("t", span);
    this.draw();
    this.askSoon(80);
  }

  /** @param {number} [about] The point that stays, from 0 to 1. */
  zoom(/** @type {number} */ factor, about = 0.5) {
    const [span, middle] = [
      Math.min(MOST_SPAN, Math.max(LEAST_SPAN, (this.to - this.from) * factor)),
      this.timeAt(about),
    ];
    this.show(`${Math.round(middle - span * about)}_${Math.round(middle + span * (1 - about))}`);
  }

  pan(/** @type {number} */ part) {
    this.show(`${Math.round(this.timeAt(part))}_${Math.round(this.timeAt(1 + part))}`);
  }

  timeAt(/** @type {number} */ part) {
    return this.from + (this.to - this.from) * part;
  }

  partAt(/** @type {MouseEvent} */ event) {
    const { left, width } = byId("axis").getBoundingClientRect();
    return Math.max(0, Math.min(1, (event.clientX - left) / width));
  }

  onWheel(/** @type {WheelEvent} */ event) {
    const isSideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!event.ctrlKey && !event.metaKey && !isSideways) return;
    event.preventDefault();
    if (isSideways) this.pan((event.deltaX || event.deltaY) / 1000);
    else this.zoom(Math.exp(Math.max(-40, Math.min(40, event.deltaY)) / 100), this.partAt(event));
  }

  /** A drag along a lane chooses a span, and a click an instant. A drag along the axis moves it. */
  onPress(/** @type {PointerEvent} */ press) {
    const track =
      press.target instanceof HTMLElement && !press.target.closest("a") ? press.target.closest(".track, #axis") : null;
    if (!(track instanceof HTMLElement) || press.button !== 0) return;
    const workspace = this.data?.workspaces.find((it) => it.query === track.dataset.query);
    const [start, band, ended] = [this.partAt(press), element("div", { className: "band" }), new AbortController()];
    let last = start;
    this.isChoosing = workspace !== undefined;
    const move = (/** @type {PointerEvent} */ event) => {
      const now = this.partAt(event);
      if (workspace)
        track.append(this.place(band, this.timeAt(Math.min(start, now)), this.timeAt(Math.max(start, now))));
      else this.pan(last - now);
      last = now;
    };
    const release = (/** @type {PointerEvent} */ event) => {
      ended.abort();
      band.remove();
      this.isChoosing = false;
      if (!workspace || event.type !== "pointerup") return;
      const [from, to] = [this.timeAt(Math.min(start, last)), this.timeAt(Math.max(start, last))];
      this.visit(
        Math.abs(last - start) < 0.004
          ? `files?${workspace.query}&at=${this.when(workspace, from)}`
          : this.spanAddress(workspace, from, to),
      );
    };
    addEventListener("pointermove", move, { signal: ended.signal });
    for (const type of /** @type {const} */ (["pointerup", "pointercancel"]))
      addEventListener(type, release, { signal: ended.signal });
  }

  when(/** @type {Workspace} */ workspace, /** @type {number} */ time) {
    return time <= workspace.timeline.start + 1
      ? "start"
      : time >= (this.data?.now ?? 0)
        ? "now"
        : `%40${(time / SECOND).toFixed(3)}`;
  }

  spanAddress(/** @type {Workspace} */ workspace, /** @type {number} */ from, /** @type {number} */ to) {
    return `span?${workspace.query}&from=${this.when(workspace, from - 1)}&to=${this.when(workspace, to + 1)}`;
  }

  /** Call when the view has changed. */
  follow(/** @type {boolean} */ asksNow) {
    this.draw();
    this.askSoon(asksNow ? 0 : 200);
  }

  askSoon(/** @type {number} */ delay) {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => void this.ask(), delay);
  }

  async ask() {
    if (document.hidden) return;
    const [own, wanted] = [++this.requests, this.wanted()];
    try {
      const response = await fetch(
        `timeline?width=${byId("axis").clientWidth}${wanted ? `&from=${wanted[0]}&to=${wanted[1]}` : ""}`,
      );
      const data = /** @type {Overview} */ (await response.json());
      if (own !== this.requests) return;
      if (this.data && this.data.version !== data.version) this.onNews();
      this.data = data;
      this.onContact(false);
      this.draw();
    } catch {
      this.onContact(true);
    }
    if (own === this.requests) this.askSoon(this.data?.is_partial ? 50 : POLL);
  }

  /**
   * @template {HTMLElement} Placed
   * @param {Placed} it
   * @param {number} from
   * @param {number} [to]
   */
  place(it, from, to) {
    const part = (/** @type {number} */ time) =>
      Math.max(-1, Math.min(101, ((time - this.from) / (this.to - this.from)) * 100));
    it.style.left = `${part(from)}%`;
    if (to !== undefined) it.style.width = `${part(to) - part(from)}%`;
    return it;
  }

  draw() {
    if (!this.data) return;
    [this.from = 0, this.to = 1] = this.wanted() ?? [this.data.from, this.data.to];
    const span = parameter("t") ?? "fit";
    for (const button of byId("timeline").querySelectorAll("[data-span]")) {
      const own = button.getAttribute("data-span");
      button.ariaPressed = String(own === span || String(Number(own) * SECOND) === span);
    }
    byId("range").textContent =
      `${formatTime(this.from)} to ${formatTime(this.to)}${this.data.is_partial ? " · reading older steps…" : ""}`;
    byId("axis").replaceChildren(...this.ticks());
    const selected = document.querySelector("[data-selected]")?.getAttribute("data-selected") ?? "";
    const drawn = JSON.stringify([
      this.from,
      this.to,
      selected,
      this.data.workspaces,
      Math.floor(this.data.now / (10 * SECOND)),
    ]);
    if (this.isChoosing) return;
    if (drawn !== this.drawn) {
      const [lanes, focused] = [byId("lanes"), document.activeElement?.closest("#lanes a")?.getAttribute("href")];
      lanes.replaceChildren(...this.data.workspaces.map((workspace) => this.workspace(workspace, selected)));
      [...lanes.querySelectorAll("a")]
        .find((link) => link.getAttribute("href") === focused)
        ?.focus({ preventScroll: true });
      this.drawn = drawn;
    }
  }

  ticks() {
    const step = TICKS.find((tick) => (this.to - this.from) / tick < byId("axis").clientWidth / 90) ?? 90 * DAY;
    const zone = new Date(this.from).getTimezoneOffset() * MINUTE;
    const ticks = [];
    for (let time = Math.ceil((this.from - zone) / step) * step + zone; time < this.to; time += step) {
      const date = new Date(time);
      const clock = date.toLocaleTimeString(undefined, {
        hourCycle: "h23",
        hour: "2-digit",
        minute: "2-digit",
        second: step < MINUTE ? "2-digit" : undefined,
        fractionalSecondDigits: step < SECOND ? 2 : undefined,
      });
      const label =
        step >= DAY || (time - zone) % DAY === 0
          ? date.toLocaleDateString(undefined, { month: "short", day: "numeric" })
          : clock;
      ticks.push(this.place(element("span", {}, label), time));
    }
    return ticks;
  }

  /** Whether it is recording, how full its store is, and how old its backup. */
  heading(/** @type {Workspace} */ { name, query, state, next, status }) {
    const parts = [
      element("a", { className: "path", href: `./?${query}` }, name),
      element("span", { className: `state ${state}` }, STATES[state] ?? state),
    ];
    if (next) parts.push(element("span", {}, "run ", element("code", {}, next)));
    if (status) {
      const meter = status.quota
        ? [element("meter", { max: status.quota, high: status.quota * 0.8, value: status.used, ariaLabel: "Store" })]
        : [];
      parts.push(element("span", { className: "store" }, ...meter, status.store));
      for (const { target, time, current, incomplete, error } of status.backups) {
        const old = time ? `${age((this.data?.now ?? 0) - Date.parse(time))} old` : "not made yet";
        parts.push(
          element(
            "span",
            { className: error || incomplete ? "alarm" : "", title: target },
            `Backup ${old}${current ? ", current" : ""}${incomplete ? ", incomplete" : ""}${error ? ", failing" : ""}`,
          ),
        );
      }
      if (!status.backups.length) parts.push(element("span", { title: "overlayctl backup add TARGET" }, "No backup"));
    }
    return element("div", { className: "about" }, ...parts);
  }

  workspace(/** @type {Workspace} */ workspace, /** @type {string} */ selected) {
    const { query, timeline, trouble, status } = workspace;
    const notes = [...(trouble ? [trouble] : []), ...(status?.warnings ?? [])].map((text) =>
      element("p", { className: "warning" }, text.replaceAll("`", "")),
    );
    const rows = timeline.lanes.map((lane) => this.lane(workspace, lane, selected));
    if (!rows.length && workspace.state === "mounted")
      rows.push(element("p", { className: "idle" }, "No changes in this span."));
    if (timeline.more_lanes)
      rows.push(
        element("p", { className: "idle" }, `${count(timeline.more_lanes, "more session")}; zoom in to see them.`),
      );
    const gaps = timeline.gaps.map(({ from, to, cause }) =>
      this.place(element("div", { className: "gap", title: `Gap: ${cause}` }), from, to),
    );
    const checkpoints = timeline.checkpoints.map(({ at, label }) => {
      const href = `files?${query}&at=${encodeURIComponent(label)}`;
      return this.place(
        element("a", { className: "checkpoint", href, title: `Checkpoint ${label}` }, element("span", {}, label)),
        at,
      );
    });
    const backdrop = element("div", { className: "backdrop" }, ...gaps, ...checkpoints);
    return element(
      "div",
      { className: "workspace" },
      this.heading(workspace),
      ...notes,
      element("div", { className: `rows ${checkpoints.length ? "flagged" : ""}` }, backdrop, ...rows),
    );
  }

  lane(
    /** @type {Workspace} */ workspace,
    /** @type {Lane} */ { actor, session, blocks, marks },
    /** @type {string} */ selected,
  ) {
    const work = (/** @type {string | null} */ id) => `work?${workspace.query}&id=${id}`;
    const block = (/** @type {Block} */ it) => {
      const words = it.id ? it.label : count(it.steps, "step");
      const deleted = it.deleted.toLocaleString();
      const facts = [
        it.id ? count(it.paths, "path") : "",
        it.id && it.deleted ? `${deleted} deleted` : "",
        !it.id && it.is_large_deletion ? `one of them deleted ${count(it.deleted, "path")}` : "",
        it.is_outside ? "reaches outside its repository" : "",
      ];
      const flags = {
        block: true,
        deletion: it.is_large_deletion,
        outside: it.is_outside,
        restore: it.is_restore,
        selected: it.id === selected || session === selected,
      };
      const className = Object.entries(flags)
        .flatMap(([name, isOn]) => (isOn ? [name] : []))
        .join(" ");
      const [href, title] = [
        it.id ? work(it.id) : this.spanAddress(workspace, it.from, it.to),
        `${it.id ?? ""} ${words}\n${formatTime(it.from)} · ${facts.filter(Boolean).join(", ")}`.trim(),
      ];
      const badge = it.is_large_deletion ? [element("b", {}, `−${deleted}`)] : [];
      return this.place(
        element("a", { className, href, title, draggable: false }, element("span", {}, ...badge, words)),
        it.from,
        it.to,
      );
    };
    const mark = (/** @type {TimelineMarker} */ it) =>
      this.place(
        element("a", {
          className: `mark ${it.kind}`,
          href: work(it.step),
          title: `${it.kind === "commit" ? "Commit" : "Refused"}: ${it.label}`,
        }),
        it.at,
      );
    const name = [
      element("span", { className: "actor" }, actor === "user" ? "you" : actor),
      element("span", { className: "dim" }, session ?? ""),
    ];
    const track = element("div", { className: "track" }, ...blocks.map(block), ...marks.map(mark));
    track.dataset.query = workspace.query;
    const label = session
      ? element("a", { className: "who", href: work(session) }, ...name)
      : element("div", { className: "who" }, ...name);
    return element("div", { className: `row hue-${session ? Number(session.slice(1)) % 6 : "none"}` }, label, track);
  }
}
