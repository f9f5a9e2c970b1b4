// Draws the lanes of every workspace, zooms, and follows new work. All text goes in as text.

/**
 * @typedef {{id: string | null, range: string, state: string | null, from: number, to: number, label: string,
 *   steps: number, paths: number, deleted: number, is_large_deletion: boolean, is_outside: boolean, is_restore: boolean}} Block
 * @typedef {{kind: string, at: number, label: string, step: string | null, time: string | null}} TimelineMarker
 * @typedef {{directory: string, name: string, address: string, base: number, made: number, merges: TimelineMarker[]}} Fork
 * @typedef {{actor: string, session: string | null, fork: string | null, blocks: Block[], marks: TimelineMarker[]}} Lane
 * @typedef {{start: number, lanes: Lane[], more_lanes: number, checkpoints: TimelineMarker[], gaps: {from: number, to: number, cause: string}[]}} Lanes
 * @typedef {{used: number, quota: number | null, store: string, warnings: string[],
 *   backups: {target: string, time: string | null, current: boolean, incomplete: boolean,
 *   error: string | null}[]}} Status
 * @typedef {{name: string, directory: string, query: string, is_shown: boolean, state: string, next: string | null,
 *   trouble: string | null, status: Status | null, timeline: Lanes, forks: Fork[]}} Workspace
 * @typedef {{now: number, from: number, to: number, version: string, is_partial: boolean, workspaces: Workspace[]}} Overview
 */

const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
const [LEAST_SPAN, MOST_SPAN, POLL] = [SECOND, 400 * DAY, 1500];
/** A press that moves this many pixels is a drag. */
const DRAG = 4;
/** @type {Record<string, string>} */
const MARKS = { commit: "Commit", refusal: "Refused", merge: "Merged" };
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

/**
 * Tells when a press in `area` begins, and when its click is over. An element that is replaced in between gets no click.
 * @param {Node} area
 * @param {(isPressed: boolean) => void} tell
 */
export function watchPresses(area, tell) {
  area.addEventListener("pointerdown", (event) => event instanceof PointerEvent && tell(event.button === 0));
  for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => setTimeout(tell, 0, false));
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

/** What the view below the lanes is about. */
function subject() {
  const {
    selected = "",
    from,
    to,
  } = /** @type {HTMLElement | null} */ (document.querySelector("main .heading"))?.dataset ?? {};
  return { selected, from, to };
}

export class Timeline {
  /** @type {Overview | null} */
  data = null;
  from = 0;
  to = 1;
  requests = 0;
  timer = 0;
  /** A lane is being pressed, for a click or a drag, so it must stay. */
  isPressed = false;
  /** What the lanes were drawn from. They are left alone while that holds, so that hover and focus stay. */
  drawn = "";
  /** When the last drag ended. The click that it ends with opens nothing. */
  draggedAt = -Infinity;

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
    section.addEventListener("click", (event) => event.timeStamp - this.draggedAt < 50 && event.preventDefault());
    for (const button of section.querySelectorAll("button")) {
      const { span, zoom, scroll } = button.dataset;
      button.onclick = () => {
        if (scroll) byId("lanes").scrollBy(0, Number(scroll) * byId("lanes").clientHeight * 0.7);
        else if (zoom) this.zoom(Number(zoom));
        else this.show(span === "fit" ? null : String(Number(span) * SECOND));
      };
    }
    watchPresses(byId("lanes"), (isPressed) => (this.isPressed = isPressed));
    byId("lanes").addEventListener("scroll", () => this.countHidden());
    document.addEventListener("visibilitychange", () => this.follow(true));
    addEventListener("resize", () => this.askSoon(100));
  }

  /** The address has `t=FROM_TO`, or `t=LENGTH` for a span that ends now. Without, the server chooses. */
  wanted() {
    const [first, second] = (parameter("t") ?? "").split("_").map(Number);
    const now = this.data?.now ?? Date.now();
    const length = Math.min(
      MOST_SPAN,
      Math.max(LEAST_SPAN, second === undefined ? (first ?? 0) : second - (first ?? 0)),
    );
    if (!first || !(first > 0) || !Number.isFinite(first + (second ?? 0))) return null;
    const from = second === undefined ? now - length * 0.97 : Math.min(first, now + MOST_SPAN);
    return [from, from + length];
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
    const target = press.target instanceof HTMLElement ? press.target : null;
    const track = target?.closest(".track, #axis");
    if (!(track instanceof HTMLElement) || press.button !== 0 || !press.isPrimary) return;
    const workspace = this.data?.workspaces.find((it) => it.query === track.dataset.query);
    const [start, band, ended] = [this.partAt(press), element("div", { className: "band" }), new AbortController()];
    let [last, isDrag] = [start, false];
    const move = (/** @type {PointerEvent} */ event) => {
      const now = this.partAt(event);
      isDrag ||= Math.abs(event.clientX - press.clientX) >= DRAG;
      if (!isDrag) return;
      if (workspace)
        track.append(this.place(band, this.timeAt(Math.min(start, now)), this.timeAt(Math.max(start, now))));
      else this.pan(last - now);
      last = now;
    };
    const release = (/** @type {PointerEvent} */ event) => {
      ended.abort();
      band.remove();
      if (!workspace || event.type !== "pointerup") return;
      const [from, to] = [this.timeAt(Math.min(start, last)), this.timeAt(Math.max(start, last))];
      if (isDrag) this.draggedAt = event.timeStamp;
      if (isDrag) this.visit(this.spanAddress(workspace, from, to));
      else if (!target?.closest("a")) this.visit(`files?${workspace.query}&at=${this.when(workspace, from)}`);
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
    const shown = document.querySelector("main")?.dataset.workspace ?? "";
    try {
      const response = await fetch(
        `timeline?${shown}&width=${byId("axis").clientWidth}${wanted ? `&from=${wanted[0]}&to=${wanted[1]}` : ""}`,
      );
      const data = /** @type {Overview} */ (await response.json());
      if (own !== this.requests) return;
      // The first answer counts too, since the view was made before it.
      if (this.data?.version !== data.version) this.onNews();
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
    const drawn = JSON.stringify([
      this.from,
      this.to,
      subject(),
      this.data.workspaces,
      Math.floor(this.data.now / (10 * SECOND)),
    ]);
    if (this.isPressed) return;
    if (drawn !== this.drawn) {
      const [lanes, focused] = [byId("lanes"), document.activeElement?.closest("#lanes a")?.getAttribute("href")];
      lanes.replaceChildren(...this.families().map((workspace) => this.workspace(workspace)));
      [...lanes.querySelectorAll("a")]
        .find((link) => link.getAttribute("href") === focused)
        ?.focus({ preventScroll: true });
      this.drawn = drawn;
    }
    this.countHidden();
  }

  /** Says how many lanes are scrolled out of sight. */
  countHidden() {
    const { top, bottom } = byId("lanes").getBoundingClientRect();
    const middles = [...byId("lanes").querySelectorAll(".row, .idle")]
      .map((row) => row.getBoundingClientRect())
      .map((box) => (box.top + box.bottom) / 2);
    for (const button of byId("beyond").querySelectorAll("button")) {
      const isUp = button.dataset.scroll === "-1";
      const number = middles.filter((middle) => (isUp ? middle < top : middle > bottom)).length;
      button.hidden = !number;
      button.textContent = `${isUp ? "↑" : "↓"} ${count(number, "more lane")}`;
    }
  }

  /**
   * Its forks and theirs, each with the workspace that has its history.
   * @returns {{fork: Fork, origin: Workspace, home: Workspace}[]}
   */
  forksOf(/** @type {Workspace} */ origin, seen = new Set([origin])) {
    return origin.forks.flatMap((fork) => {
      const has = (/** @type {Workspace} */ it) => it.timeline.lanes.some((lane) => lane.fork === fork.directory);
      const all = this.data?.workspaces ?? [];
      const home = all.find((it) => it.directory === fork.directory) ?? all.find(has) ?? origin;
      const own = { fork, origin, home };
      return seen.has(home) || home.directory !== fork.directory ? [own] : [own, ...this.forksOf(home, seen.add(home))];
    });
  }

  /** The workspaces that are no fork of another. The one that is shown, or whose fork is, comes first. */
  families() {
    const [all, drawn, heads] = [this.data?.workspaces ?? [], new Set(), /** @type {Workspace[]} */ ([])];
    const members = (/** @type {Workspace} */ head) =>
      this.forksOf(head).flatMap(({ fork, home }) => (home.directory === fork.directory ? [home] : []));
    const forks = new Set(all.flatMap(members));
    for (const workspace of [...all.filter((it) => !forks.has(it)), ...forks]) {
      if (drawn.has(workspace)) continue;
      const family = [workspace, ...members(workspace)];
      for (const member of family) drawn.add(member);
      heads[family.some((it) => it.is_shown) ? "unshift" : "push"](workspace);
    }
    return heads;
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
  heading(/** @type {Workspace} */ { name, query, state, next, status, is_shown }) {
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
    return element("div", { className: `about ${is_shown ? "shown" : ""}` }, ...parts);
  }

  notes(/** @type {Workspace} */ { trouble, status }) {
    return [...(trouble ? [trouble] : []), ...(status?.warnings ?? [])].map((text) =>
      element("p", { className: "warning" }, text.replaceAll("`", "")),
    );
  }

  /** A line that branches off at the fork's base, and under it the lanes of those who worked there. */
  fork(/** @type {{fork: Fork, origin: Workspace, home: Workspace}} */ { fork, origin, home }) {
    const lanes = home.timeline.lanes.filter((lane) => lane.fork === fork.directory);
    const isOwn = home.directory === fork.directory;
    const notes = isOwn ? this.notes(home) : [];
    const standsOut = isOwn && (home.is_shown || home.state !== "mounted" || notes.length > 0);
    const isInSpan = fork.base <= this.to && (fork.merges.at(-1)?.at ?? fork.made) >= this.from;
    if (!lanes.length && !standsOut && !isInSpan) return [];
    const title = `The fork ${fork.directory}, made of ${formatTime(fork.base)}`;
    const track = element(
      "div",
      { className: "branches" },
      this.place(element("a", { className: "branch", href: fork.address, title }), fork.base, this.to),
      ...fork.merges.filter(({ at }) => at >= this.from && at <= this.to).map((it) => this.mark(origin, it)),
    );
    const label = element(
      "a",
      { className: "who", href: fork.address, title },
      element("span", { className: "path" }, fork.name),
    );
    return [
      element("div", { className: "row fork" }, label, track),
      ...(standsOut ? [this.heading(home), ...notes] : []),
      ...lanes.map((lane) => this.lane(home, lane, "forked")),
    ];
  }

  workspace(/** @type {Workspace} */ workspace) {
    const [{ query, timeline }, forks] = [workspace, this.forksOf(workspace)];
    const own = timeline.lanes.filter((lane) => !forks.some(({ fork }) => fork.directory === lane.fork));
    /** @type {HTMLElement[]} */
    const rows = own.map((lane) => this.lane(workspace, lane));
    if (!rows.length) rows.push(element("p", { className: "idle" }, "No changes in this span."));
    if (timeline.more_lanes)
      rows.push(
        element("p", { className: "idle" }, `${count(timeline.more_lanes, "more session")}; zoom in to see them.`),
      );
    rows.push(...forks.flatMap((fork) => this.fork(fork)));
    const { from, to } = subject();
    const bands =
      from && (workspace.is_shown || forks.some(({ home }) => home.is_shown))
        ? [this.place(element("div", { className: "band" }), Date.parse(from), to ? Date.parse(to) : this.data?.now)]
        : [];
    const gaps = timeline.gaps.map(({ from, to, cause }) =>
      this.place(element("div", { className: "gap", title: `Gap: ${cause}` }), from, to),
    );
    const checkpoints = timeline.checkpoints.map(({ at, label, time }) => {
      const href = `files?${query}&at=${encodeURIComponent(time ?? "")}`;
      return this.place(
        element("a", { className: "checkpoint", href, title: `Checkpoint ${label}` }, element("span", {}, label)),
        at,
      );
    });
    const backdrop = element("div", { className: "backdrop" }, ...gaps, ...bands, ...checkpoints);
    return element(
      "div",
      { className: "workspace" },
      this.heading(workspace),
      ...this.notes(workspace),
      element("div", { className: `rows ${checkpoints.length ? "flagged" : ""}` }, backdrop, ...rows),
    );
  }

  mark(/** @type {Workspace} */ { query }, /** @type {TimelineMarker} */ { kind, step, label, at }) {
    const [href, title] = [`work?${query}&id=${step}`, `${MARKS[kind]}: ${label}`];
    return this.place(element("a", { className: `mark ${kind}`, href, title, draggable: false }), at);
  }

  lane(/** @type {Workspace} */ workspace, /** @type {Lane} */ { actor, session, blocks, marks }, kind = "") {
    // Each workspace numbers its own steps.
    const selected = workspace.is_shown ? subject().selected : "";
    const work = (/** @type {string | null} */ id) => `work?${workspace.query}&id=${id}`;
    const block = (/** @type {Block} */ it) => {
      const words = it.id ? it.label : count(it.steps, "step");
      const deleted = it.deleted.toLocaleString();
      const facts = [
        it.id ? count(it.paths, "path") : "",
        it.id && it.deleted ? `${deleted} deleted` : "",
        !it.id && it.is_large_deletion ? `one of them deleted ${count(it.deleted, "path")}` : "",
        it.is_outside ? "reaches outside its repository" : "",
        it.state?.replace("_", " "),
      ];
      const told = facts.filter(Boolean).join(", ");
      const flags = {
        block: true,
        deletion: it.is_large_deletion,
        outside: it.is_outside,
        restore: it.is_restore,
        fresh: it.state === "new",
        reverted: it.state === "reverted",
        selected: (it.id ?? it.range) === selected || session === selected,
      };
      const className = Object.entries(flags)
        .flatMap(([name, isOn]) => (isOn ? [name] : []))
        .join(" ");
      const [href, title] = [
        work(it.id ?? it.range),
        `${it.id ?? ""} ${words}\n${[formatTime(it.from), told].filter(Boolean).join(" · ")}`.trim(),
      ];
      const badge = it.is_large_deletion ? [element("b", {}, `−${deleted}`)] : [];
      return this.place(
        element("a", { className, href, title, draggable: false }, element("span", {}, ...badge, words)),
        it.from,
        it.to,
      );
    };
    const name = [
      element("span", { className: "actor" }, actor === "user" ? "you" : actor),
      element("span", { className: "dim" }, session ?? ""),
    ];
    const track = element(
      "div",
      { className: "track" },
      ...blocks.map(block),
      ...marks.map((it) => this.mark(workspace, it)),
    );
    track.dataset.query = workspace.query;
    const label = session
      ? element("a", { className: "who", href: work(session) }, ...name)
      : element("div", { className: "who" }, ...name);
    return element(
      "div",
      { className: `row ${kind} hue-${session ? Number(session.slice(1)) % 6 : "none"}` },
      label,
      track,
    );
  }
}
