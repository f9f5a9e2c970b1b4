// Moves between views without reloading the timeline, fetches diffs as they are opened, and has the keys.

import { Timeline, formatTime, parameter, setParameter, watchPresses, withParameter } from "./timeline.js";

/** The parameters that say how things are shown. They stay from one view to the next. */
const KEPT = ["t", "view"];
const offline = /** @type {HTMLElement} */ (document.getElementById("offline"));
const timeline = new Timeline(visit, refreshIfLive, (isDown) => (offline.hidden = !isDown));
/** Only the latest request's answer is shown. */
let latest = 0;
/** How many views are on their way, and whether history has changed meanwhile. */
let [pending, isOutdated] = [0, false];
/** What each part was made from. One whose text is the same again stays as it is. */
const sources = /** @type {WeakMap<Element, string>} */ (new WeakMap());
/** The last view in this tab that was no preview, which is where Cancel leads. */
let lastView = "";
/** Nothing is replaced by itself while a button of the mouse is down. */
let isPressed = false;

/** @returns {HTMLElement} */
function main() {
  return /** @type {HTMLElement} */ (document.querySelector("main"));
}

/**
 * @param {string} address
 * @param {RequestInit} [options]
 */
async function fetchPage(address, options) {
  const response = await fetch(address, options);
  offline.hidden = response.status !== 403;
  return { response, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

/** What tells an element from its neighbours, whatever comes or goes around it. */
function identity(/** @type {Element} */ element) {
  const around = [element.closest("details")?.dataset.src, element.closest(".line")?.querySelector("a")?.href];
  const own = element.getAttribute("href") ?? element.getAttribute("name") ?? element.getAttribute("data-key");
  return [...around, element.tagName, own].join(" ");
}

/** Has `swap` put `next` in the place of `old`, and keeps what is open, loaded, typed and focused there. */
function renew(/** @type {Element} */ old, /** @type {Element} */ next, /** @type {() => Element} */ swap) {
  const focused = document.activeElement;
  const own = focused !== old && old.contains(focused) && focused ? identity(focused) : null;
  for (const field of old.querySelectorAll("input")) next.querySelector(`[name="${field.name}"]`)?.replaceWith(field);
  const earlier = new Map([...old.querySelectorAll("details")].map((details) => [details.dataset.src, details]));
  for (const details of next.querySelectorAll("details")) {
    const [was, body] = [earlier.get(details.dataset.src), details.querySelector(":scope > .body")];
    details.open = was?.open ?? details.open;
    if (was?.open) body?.replaceWith(was.querySelector(":scope > .body") ?? body);
  }
  const part = swap();
  const again = [...part.querySelectorAll("a, summary, input, [data-key], .item")].find((it) => identity(it) === own);
  if (again instanceof HTMLElement) again.focus({ preventScroll: true });
  return adorn(part);
}

/** Says that an action got no answer, and lets it be tried again. */
function reportLoss() {
  for (const button of main().querySelectorAll("[data-sent]")) {
    button.removeAttribute("disabled");
    button.removeAttribute("data-sent");
  }
  document.getElementById("lost")?.remove();
  const textContent = "That request got no answer. The activity shows whether it was carried out.";
  main().prepend(
    Object.assign(document.createElement("p"), { id: "lost", className: "banner bad", role: "alert", textContent }),
  );
}

/**
 * @param {string} address
 * @param {"push" | "replace" | "back" | "post" | "refresh"} [how]
 */
async function visit(address, how = "push") {
  const own = ++latest;
  const sender = main().querySelector("[data-sent]");
  pending++;
  document.body.classList.toggle("busy", how !== "refresh");
  try {
    const { response, page } = await fetchPage(address, { method: how === "post" ? "POST" : "GET" });
    const [next, top, old] = [page.querySelector("main"), page.getElementById("top"), main()];
    if (own !== latest) return;
    if (!next || !top) throw new Error(response.statusText);
    sources.set(next, next.outerHTML);
    document.title = page.title;
    if (how === "refresh") {
      if (sources.get(old) === sources.get(next)) return;
      if (isPressed) return void (isOutdated = true);
      const loaded = renew(old, next, () => (old.replaceWith(next), next));
      timeline.draw();
      return await loaded;
    }
    const position = items().findIndex((item) => item.closest(".line")?.contains(sender));
    if (how !== "back") {
      const kept = KEPT.reduce((url, name) => withParameter(url, name, parameter(name)), response.url);
      history[how === "push" ? "pushState" : "replaceState"](null, "", kept);
    }
    document.getElementById("top")?.replaceWith(top);
    old.replaceWith(next);
    void arrive();
    // After a prompt has been accepted, the next one has its place.
    const successor = how === "post" && next.querySelector("[data-queue]") ? items()[position] : undefined;
    (successor ?? next).focus({ preventScroll: !successor });
    if ((how === "push" || how === "post") && !successor) scrollTo(0, 0);
    timeline.follow(how === "post");
  } catch {
    if (how === "post") reportLoss();
    else offline.hidden = false;
  } finally {
    if (own === latest) document.body.classList.remove("busy");
    if (--pending === 0 && isOutdated) refreshIfLive();
  }
}

function arrive() {
  if (!main().querySelector("[data-cancel], [data-choice]")) lastView = location.href;
  return adorn(main());
}

function refreshIfLive() {
  isOutdated = pending > 0 || isPressed;
  // A view may name the address that keeps it on the same subject.
  const address = main().querySelector("[data-live]:not(details *)")?.getAttribute("data-live");
  if (!isOutdated && typeof address === "string") void visit(address || location.href, "refresh");
}

/** The parts that have been asked for. */
const asked = /** @type {WeakSet<Element>} */ (new WeakSet());

/** @param {HTMLDetailsElement} details */
async function load(details) {
  const [address, body] = [details.dataset.src, details.querySelector(":scope > .body")];
  if (!details.open || !address || !body || asked.has(details)) return;
  asked.add(details);
  try {
    const { page } = await fetchPage(address);
    const next = page.querySelector("main") ?? page.body;
    if (sources.get(body) === next.innerHTML || body.parentElement !== details) return;
    sources.set(body, next.innerHTML);
    await renew(body, next, () => (body.replaceChildren(...next.childNodes), body));
  } catch {
    asked.delete(details);
    offline.hidden = false;
  }
}

/**
 * Ends when its open parts have been loaded.
 * @param {Element} part
 */
function adorn(part) {
  adornFiles(part);
  for (const time of part.querySelectorAll("time")) time.textContent = formatTime(Date.parse(time.dateTime));
  const view = parameter("view") ?? (matchMedia("(max-width: 860px)").matches ? "unified" : "split");
  document.body.dataset.view = view;
  for (const button of document.querySelectorAll("button[data-view]"))
    button.ariaPressed = String(button.getAttribute("data-view") === view);
  for (const link of document.querySelectorAll("#top nav a")) {
    if (link instanceof HTMLAnchorElement) link.ariaCurrent = link.pathname === location.pathname ? "page" : null;
  }
  return Promise.all([...part.querySelectorAll("details")].map(load)).then(() => {});
}

/**
 * Scrolls to the chosen version, and tells the server in which zone a time is typed.
 * @param {Element} part
 */
function adornFiles(part) {
  const version = part.querySelector("aside .current");
  if (version instanceof HTMLElement) version.parentElement?.scrollTo(0, version.offsetTop - 80);
  part.querySelector("[name=zone]")?.setAttribute("value", Intl.DateTimeFormat().resolvedOptions().timeZone);
  part.querySelector("[name=offset]")?.setAttribute("value", String(-new Date().getTimezoneOffset()));
}

/** @param {string} view */
function setView(view) {
  setParameter("view", view);
  void adorn(main());
}

function items() {
  return [...main().querySelectorAll(".item")].filter((item) => item instanceof HTMLElement);
}

/** @param {number} by */
function moveFocus(by) {
  const all = items();
  const at = all.findIndex((item) => item.contains(document.activeElement));
  all[Math.max(0, Math.min(all.length - 1, at + by))]?.focus();
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
}

/** @type {Record<string, () => void>} */
const KEYS = {
  "/": () => /** @type {HTMLInputElement} */ (document.querySelector("[type=search]")).select(),
  "?": () => document.getElementById("keys")?.togglePopover(),
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  v: () => setView(document.body.dataset.view === "split" ? "unified" : "split"),
  "+": () => timeline.zoom(0.5),
  "=": () => timeline.zoom(0.5),
  "-": () => timeline.zoom(2),
  "[": () => timeline.pan(-0.25),
  "]": () => timeline.pan(0.25),
  0: () => timeline.show(null),
};

document.addEventListener("keydown", (event) => {
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Escape") main().focus();
  } else if (!event.ctrlKey && !event.metaKey && !event.altKey) {
    // A row's keys work while it has the focus.
    const row = document.activeElement?.closest(".line");
    const links = [...document.querySelectorAll(`[data-key="${CSS.escape(event.key)}"]`)];
    const link = links.find((it) => [null, row].includes(it.closest(".line")));
    if (link && ((event.repeat && link.tagName === "BUTTON") || document.querySelector(":popover-open"))) return;
    const act = link instanceof HTMLElement ? () => link.click() : KEYS[event.key];
    if (act) event.preventDefault();
    act?.();
  }
});

document.addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target.closest("a, button") : null;
  if (target instanceof HTMLAnchorElement) {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || target.hasAttribute("download"))
      return;
    event.preventDefault();
    if ("cancel" in target.dataset) void visit(lastView || target.href, "replace");
    else void visit(target.href, "choice" in target.dataset ? "replace" : "push");
  } else if (target instanceof HTMLElement) {
    if (target.dataset.view) setView(target.dataset.view);
    if (target.id === "theme") switchTheme();
    if ("copy" in target.dataset) {
      void navigator.clipboard
        .writeText(target.previousElementSibling?.textContent ?? "")
        .then(() => (target.textContent = "Copied"));
    }
  }
});

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const fields = [...form.querySelectorAll("input")];
  event.preventDefault();
  for (const button of form.method === "post" ? form.querySelectorAll("button") : []) {
    button.disabled = true;
    button.dataset.sent = "";
  }
  void visit(
    fields.reduce((url, field) => withParameter(url, field.name, field.value), form.action),
    form.method === "post" ? "post" : "push",
  );
});

document.addEventListener(
  "toggle",
  (event) => event.target instanceof HTMLDetailsElement && void load(event.target),
  true,
);
watchPresses(document, (isDown) => {
  isPressed = isDown;
  if (isOutdated) refreshIfLive();
});
addEventListener("popstate", () => void visit(location.href, "back"));

const theme = localStorage.getItem("theme");
if (theme) document.documentElement.dataset.theme = theme;
sources.set(main(), main().outerHTML);
void arrive();
timeline.follow(true);
