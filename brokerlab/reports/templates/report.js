"use strict";
// Draws each story: the followed events from send to effect, and the lanes on one time axis.
// Text from a run is only ever set as textContent.

const stories = JSON.parse(document.getElementById("stories").textContent);
const ROW = 22, LEFT = 96, RIGHT = 14, FOLLOWED = 6, PLAY_MS = 6000;
const SIGNS = { fault: "✕", repair: "+", rebalance: "◇", failed: "!", dead: "■" };

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const node = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

const colour = key => `hsl(${(key * 137.5) % 360} 65% 45%)`;
const valueAt = (points, time) => points.findLast(([at]) => at <= time)?.[1] ?? 0;
const count = number => number.toLocaleString("en");

function prepare(story) {
  for (const lane of story.lanes) {
    lane.events = lane.events.map(([number, sent, steps, ends, outcome]) => ({
      number, sent, outcome, ends: ends || {}, key: story.events[number][0], label: story.events[number][1],
      steps: steps.map(([at, row, op]) => ({ at, op, row: lane.rows[row] })),
    }));
    lane.rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  }
  return story;
}

// The events of one key, around those of `focus`.
function around(story, key, focus) {
  if (story.keys[key] === null && focus.length) return focus;
  const own = story.events.flatMap(([its], number) => (its === key ? [number] : []));
  const distance = number => Math.min(...(focus.length ? focus : own.slice(0, 1)).map(n => Math.abs(own.indexOf(n) - own.indexOf(number))));
  return [...own].sort((a, b) => distance(a) - distance(b)).slice(0, FOLLOWED).sort((a, b) => a - b);
}

// What became of each followed event in one group, in the order that it happened.
function effects(lane, events, group, keyed) {
  const found = events.flatMap(event => event.steps
    .filter(step => ["handled", "skipped"].includes(step.op) && step.row.group === group).map(step => ({ event, ...step })));
  const seen = new Set();
  let latest = -1;
  for (const effect of found.sort((a, b) => a.at - b.at)) {
    const { number, label } = effect.event, late = keyed && !seen.has(number) && number < latest;
    effect.odd = late || (seen.has(number) && effect.op === "handled");
    effect.words = effect.op === "skipped" ? "repeat skipped" : late ? "OVERTAKEN" : effect.odd ? "AGAIN" : label.replace(/'| of .*/g, "");
    seen.add(number);
    latest = Math.max(latest, number);
  }
  for (const event of events.filter(each => !seen.has(each.number))) {
    const fate = event.ends[group] ?? (event.outcome ? `send ${event.outcome}` : lane.audited ? "lost" : "unaccounted");
    const next = found.findIndex(effect => effect.event.number > event.number);
    found.splice(next < 0 ? found.length : next, 0, { event, odd: true, words: fate.toUpperCase() });
  }
  return found;
}

// Maps times to parts of the axis and back. A long stretch in which nothing happens on any lane is drawn shorter.
function timeScale(story, [from, to]) {
  const busy = story.lanes.flatMap(lane => [
    ...lane.events.flatMap(event => [event.sent, ...event.steps.map(step => step.at)]),
    ...lane.rows.flatMap(row => row.marks.map(([at]) => at)),
  ]).filter(at => at > from && at < to);
  const times = [from, ...busy.sort((a, b) => a - b), to];
  const idle = times.slice(1).map((at, n) => [times[n], at]).filter(([a, b]) => b - a > 0.15 * (to - from));
  const rest = idle.reduce((left, [a, b]) => left - (b - a), to - from), short = Math.max(rest, 1e-4) / 8;
  const knots = [[from, 0]];
  for (const [at, isIdle] of [...idle.flatMap(([a, b]) => [[a, false], [b, true]]), [to, false]]) {
    const [before, place] = knots.at(-1);
    knots.push([at, place + (isIdle ? Math.min(short, at - before) : at - before)]);
  }
  const whole = knots.at(-1)[1], between = (value, given, wanted) => {
    const n = Math.max(1, knots.findIndex(knot => knot[given] >= value)), [a, b] = [knots[n - 1], knots[n]];
    return a[wanted] + ((value - a[given]) / (b[given] - a[given] || 1)) * (b[wanted] - a[wanted]);
  };
  return { from, to, idle, part: at => between(at, 0, 1) / whole, time: part => (part < 1 ? between(part * whole, 1, 0) : to) };
}

function drawPaths(parent, story, followed, group) {
  parent.replaceChildren();
  for (const lane of story.lanes) {
    const box = add(parent, "div"), events = lane.events.filter(event => followed.includes(event.number));
    const found = effects(lane, events, group, story.keys[events[0]?.key] !== null);
    add(box, "h3", {}, lane.name);
    const svg = add(box, "svg", { viewBox: `0 0 270 ${20 * found.length + 22}`, role: "img" });
    add(svg, "text", { y: 12, fill: "#555" }, "sent");
    add(svg, "text", { x: 168, y: 12, fill: "#555" }, `effect in ${group}`);
    const y = place => 31 + 20 * place, place = event => followed.indexOf(event.number) + 1;
    events.forEach((event, n) => {
      add(svg, "text", { y: y(n) }, `${place(event)} ${event.label.replace(/'| of/g, "")}`);
    });
    found.forEach((effect, n) => {
      const { event } = effect, line = add(svg, "g", { class: effect.odd ? "odd" : "" });
      const when = effect.row ? `, ${effect.op} by ${effect.row.name} at ${effect.at} s` : "";
      add(line, "title", {}, `${event.label}: sent at ${event.sent} s${when}`);
      const dashes = effect.row ? "" : "3 3";
      add(line, "line", { x1: 124, y1: y(events.indexOf(event)) - 4, x2: 164, y2: y(n) - 4, "stroke-dasharray": dashes });
      add(line, "text", { x: 168, y: y(n) }, `${place(event)} ${effect.words}`);
    });
  }
}

function drawLane(svg, lane, followed, scale, width) {
  const x = at => LEFT + scale.part(at) * (width - LEFT - RIGHT), shown = at => at >= scale.from && at <= scale.to;
  const y = row => ROW * (lane.rows.indexOf(row) + 1) + 12, height = ROW * (lane.rows.length + 1) + 4;
  const sign = (at, row, symbol, words, attributes = {}) => shown(at) && add(add(svg, "text", {
    x: x(at), y: y(row) + 5, "text-anchor": "middle", "font-size": 15, "font-weight": "bold", ...attributes,
  }, symbol), "title", {}, `${words}, at ${at} s`);
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  for (const [a, b] of scale.idle) {
    add(svg, "rect", { x: x(a), width: x(b) - x(a), height, fill: "#f0f0f0" });
    add(svg, "text", { x: (x(a) + x(b)) / 2, y: 10, "text-anchor": "middle", fill: "#555" }, `${(b - a).toPrecision(2)} s`);
  }
  for (const row of [null, ...lane.rows]) {
    add(svg, "text", { y: y(row) + 4 }, row ? row.name : "sent");
    add(svg, "line", { x1: LEFT, x2: width - RIGHT, y1: y(row), y2: y(row), stroke: "#e4e4e4" });
  }
  for (const event of lane.events) {
    for (const { at, row } of [{ at: event.sent, row: null }, ...event.steps].filter(step => shown(step.at))) {
      add(svg, "rect", { x: x(at) - 1, y: y(row) - 6, width: 2, height: 12, fill: colour(event.key), opacity: 0.6, "data-event": event.number });
    }
  }
  for (const row of lane.rows) {
    for (const at of row.commits) sign(at, row, "▴", "passed on for commit or ack", { dy: 8, "font-size": 9, fill: "#555" });
  }
  for (const event of lane.events.filter(each => followed.includes(each.number))) {
    for (const { at, row } of event.steps.filter(step => shown(step.at) && shown(event.sent))) {
      add(svg, "line", { x1: x(event.sent), y1: y(null), x2: x(at), y2: y(row), stroke: "#1b1b1b" });
    }
    for (const { at, row } of [{ at: event.sent, row: null }, ...event.steps].filter(step => shown(step.at))) {
      const dot = add(svg, "g", { class: "followed" });
      add(dot, "circle", { cx: x(at), cy: y(row), r: 7, fill: "#fff", stroke: "#1b1b1b" });
      add(dot, "text", { x: x(at), y: y(row) + 4, "text-anchor": "middle" }, followed.indexOf(event.number) + 1);
    }
  }
  const halo = { stroke: "#fff", "stroke-width": 3, "paint-order": "stroke" };
  for (const event of lane.events) {
    for (const { at, row, op } of event.steps.filter(step => step.op in SIGNS)) {
      sign(at, row, SIGNS[op], `${event.label}: ${op === "dead" ? "dead letter" : op}`, { ...halo, class: op });
    }
  }
  for (const row of lane.rows) {
    for (const [at, kind, words] of row.marks) sign(at, row, SIGNS[kind], words, { ...halo, class: kind, fill: kind === "fault" ? "#b00020" : "#1b1b1b" });
  }
  const future = add(svg, "rect", { width, height, fill: "#fff", opacity: 0.8, stroke: "#1b1b1b", "pointer-events": "none" });
  return time => future.setAttribute("x", time >= scale.to ? width + 1 : x(time));
}

function drawAxis(svg, scale, width) {
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", 16);
  const digits = Math.max(0, 2 - Math.floor(Math.log10(scale.to - scale.from)));
  for (const part of width < 500 ? [0, 0.5, 1] : [0, 0.25, 0.5, 0.75, 1]) {
    const anchor = part === 0 ? "start" : part === 1 ? "end" : "middle";
    add(svg, "text", { x: LEFT + part * (width - LEFT - RIGHT), y: 12, "text-anchor": anchor }, `${scale.time(part).toFixed(digits)} s`);
  }
}

// What the broker holds at that time: a log and each group's place in it, or each group's queue.
function drawStore(parent, lane, time) {
  const kept = valueAt(lane.kept, time), share = number => `${(100 * number) / lane.sent}%`;
  const bar = (words, filled, mark) => {
    add(parent, "div", {}, words);
    const track = add(parent, "div", { class: "bar" });
    add(track, "i").style.width = share(filled);
    if (mark !== undefined) add(track, "b").style.left = share(mark);
  };
  parent.replaceChildren();
  if (lane.log) add(parent, "b", {}, `The log keeps ${count(kept)}`);
  for (const [name, group] of Object.entries(lane.groups)) {
    const backlog = valueAt(group.backlog, time), place = Math.max(0, kept - backlog);
    if (time < group.since) bar(`${name} is not there yet`, 0);
    else if (lane.log) bar(`${name} has committed ${count(place)}`, kept, place);
    else bar(`The queue of ${name} holds ${count(backlog)}`, backlog);
  }
}

function tell(root) {
  const story = prepare(stories[root.dataset.story]), find = selector => root.querySelector(selector);
  root.append(document.getElementById("story").content.cloneNode(true));
  const anomaly = find(".anomaly"), key = find(".key"), slider = find(".time"), play = find(".play");
  const name = each => each ?? "(no key)";
  story.anomalies.forEach((each, n) => add(anomaly, "option", { value: n }, each.words));
  [...story.keys.entries()].sort((a, b) => name(a[1]).localeCompare(name(b[1]), "en", { numeric: true }))
    .forEach(([n, each]) => add(key, "option", { value: n }, name(each)));
  const boxes = story.lanes.map(lane => {
    const box = add(find(".lanes"), "div", { class: "lane" });
    add(box, "h3", {}, lane.name);
    return { lane, svg: add(box, "svg"), store: add(box, "div", { class: "store" }) };
  });
  const axis = add(add(find(".lanes"), "div", { class: "lane" }), "svg");
  const sent = Math.max(...story.lanes.map(lane => lane.sent));
  if (story.events.length < sent) {
    find(".sampled").textContent = `${count(story.events.length)} of ${count(sent)} events are drawn. Totals count all.`;
  }
  let followed = [], frame = 0, scale;

  function show() {
    const time = scale.time(slider.valueAsNumber);
    find("output").textContent = `${time.toFixed(3)} s`;
    for (const box of boxes) {
      box.reveal(time);
      drawStore(box.store, box.lane, time);
    }
  }

  function draw() {
    let span = [0, Math.max(0.001, ...story.lanes.map(lane => lane.seconds))];
    const times = story.lanes.flatMap(lane => lane.events.filter(event => followed.includes(event.number)))
      .flatMap(event => [event.sent, ...event.steps.map(step => step.at)]);
    if (find(".zoom").checked && times.length) {
      const first = Math.min(...times), last = Math.max(...times), margin = 0.05 * (last - first) + 0.001;
      span = [Math.max(0, first - margin), last + margin];
    }
    scale = timeScale(story, span);
    slider.value = 1;
    const width = Math.max(2 * LEFT, parseFloat(getComputedStyle(axis.parentNode).gridTemplateColumns) || 0);
    for (const box of boxes) box.reveal = drawLane(box.svg, box.lane, followed, scale, width);
    drawAxis(axis, scale, width);
    show();
  }

  function follow(focus, group = Object.keys(story.lanes[0].groups)[0]) {
    if (focus.length) key.value = story.events[focus[0]][0];
    followed = around(story, Number(key.value), focus);
    drawPaths(find(".paths"), story, followed, group);
    draw();
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = 0;
    play.textContent = "Play";
  }

  anomaly.onchange = () => follow(story.anomalies[anomaly.value]?.events ?? [], story.anomalies[anomaly.value]?.group);
  key.onchange = () => { anomaly.value = ""; follow([]); };
  find(".lanes").onclick = ({ target }) => {
    if (target.dataset.event) { anomaly.value = ""; follow([Number(target.dataset.event)]); }
  };
  find(".zoom").onchange = draw;
  slider.oninput = () => { pause(); show(); };
  play.onclick = () => {
    if (frame) return pause();
    const began = performance.now() - (slider.valueAsNumber % 1) * PLAY_MS;
    play.textContent = "Pause";
    (function step() {
      const part = Math.min(1, (performance.now() - began) / PLAY_MS);
      slider.value = part;
      show();
      if (part < 1) frame = requestAnimationFrame(step); else pause();
    })();
  };
  let drawnAt = root.clientWidth;
  addEventListener("resize", () => { if (drawnAt !== (drawnAt = root.clientWidth)) draw(); });
  anomaly.value = story.anomalies.length ? 0 : "";
  anomaly.onchange();
}

// A run may have fifty stories, so each is drawn when it comes near the screen.
const watcher = new IntersectionObserver(entries => {
  for (const { target } of entries.filter(entry => entry.isIntersecting)) {
    watcher.unobserve(target);
    tell(target);
  }
}, { rootMargin: "0px 0px 1500px 0px" });
document.querySelectorAll(".story").forEach(each => watcher.observe(each));
