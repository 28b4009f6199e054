// The list of alarms, with filters, paging and "Acknowledge all". Every count in it comes from the store.

import { buildUrl, getLiveJson, sendJson } from "../api.js";
import { buildLink, createRenderer, h, showToast } from "../dom.js";
import { formatCount, formatTimestamp } from "../format.js";
import { renderEmptyState, renderPill, renderSelect } from "../widgets.js";

const PAGE_SIZE = 25;
const STATE_CHOICES = [
  ["", "All alarms"],
  ["active", "Active"],
  ["unacknowledged", "Not acknowledged"],
  ["shelved", "Shelved"],
  ["cleared", "Cleared"],
];
const KIND_CHOICES = [
  ["", "Of any kind"],
  ["detector", "Changed sound"],
  ["classifier", "Named fault"],
  ["segmenter", "Event"],
  ["cycle", "Cycle"],
  ["regressor", "Value past a limit"],
  ["wear", "Wear"],
  ["chatter", "Chatter"],
  ["unit", "Failed unit"],
  ["stopped", "Machine stopped"],
  ["sensor", "Sensor"],
  ["context", "Speed or state"],
  ["model", "Replaced model"],
  ["output", "Notifications"],
  ["store", "Disk"],
];

// Each list's filters and offset, by sensor. They outlive the page, so that returning from an alarm restores them.
const savedViews = new Map();

export const renderAlarmPills = (alarm) => [
  alarm.active ? renderPill("Active", "bad solid") : renderPill("Cleared"),
  alarm.acknowledged && alarm.verdict === null && renderPill("Acknowledged"),
  alarm.verdict !== null && renderPill(alarm.verdict ? "True alarm" : "False alarm", "info"),
  alarm.adapted && renderPill("Learnt as normal", "info"),
  alarm.shelved_until && renderPill(`Shelved until ${formatTimestamp(alarm.shelved_until)}`, "warn"),
  alarm.replay && renderPill("Replay"),
];

/** Returns the `element`, and `update` to fetch it again. With a `sensor`, it lists only that sensor's alarms. */
export function createAlarmList(sensor) {
  if (!savedViews.has(sensor)) savedViews.set(sensor, { state: "", kind: "", sensor: "", offset: 0 });
  const view = savedViews.get(sensor);
  const list = h("div");
  const pager = h(".pager");
  const bulkAction = h("span");
  const sensorFilter = createFilter("Sensor", "sensor", []);
  const filters = h(
    ".row.filters",
    { hidden: true },
    createFilter("State", "state", STATE_CHOICES),
    createFilter("Kind", "kind", KIND_CHOICES),
    sensorFilter,
  );
  let requestCount = 0;
  let bulkRequest = {};

  function createFilter(label, key, choices) {
    const onchange = (event) => {
      view[key] = event.target.value;
      goToOffset(0);
    };
    return renderSelect(choices, { "aria-label": label, value: view[key], onchange });
  }

  function goToOffset(offset) {
    view.offset = offset;
    return update();
  }

  async function acknowledgeAlarm({ id }) {
    await sendJson("POST", buildUrl("alarms", id, "acknowledge"));
    await update();
  }

  async function acknowledgeAll() {
    const { acknowledged } = await sendJson("POST", buildUrl("alarms", "acknowledge"), bulkRequest);
    showToast(`Acknowledged ${formatCount(acknowledged, "alarm")}.`);
    await update();
  }

  function renderAlarm(alarm) {
    const title = [h("small", `${alarm.sensor} · ${formatTimestamp(alarm.raised)}`), h("b", alarm.message)];
    const button = !alarm.acknowledged && h("button.small", { onclick: () => acknowledgeAlarm(alarm) }, "Acknowledge");
    return h(
      "article.alarm",
      { class: `${alarm.active ? "active" : ""} ${alarm.acknowledged ? "" : "unacknowledged"}` },
      h("a", { href: buildLink("alarm", { id: alarm.id }) }, title),
      h(".row", h("span.pills", renderAlarmPills(alarm)), button),
    );
  }

  const showAlarms = createRenderer(list, ({ alarms, isFiltered }) => {
    if (alarms.length) return h(".card.list", alarms.map(renderAlarm));
    if (isFiltered) return renderEmptyState("bell", "None of these", "No alarm matches the filters.");
    return renderEmptyState("bell", "No alarms", "When a sound changes, it appears here with its clip and spectrum.");
  });
  const showPager = createRenderer(pager, ({ offset, total }) => {
    const renderButton = (text, target) =>
      h("button.small", { disabled: target < 0 || target >= total, onclick: () => goToOffset(target) }, text);
    const range = h(
      "small",
      `${offset + 1} to ${Math.min(total, offset + PAGE_SIZE)} of ${total.toLocaleString("en")}`,
    );
    return (
      total > PAGE_SIZE && [renderButton("Newer", offset - PAGE_SIZE), range, renderButton("Older", offset + PAGE_SIZE)]
    );
  });
  const showBulkAction = createRenderer(
    bulkAction,
    (total) =>
      total > 1 && h("button.small", { onclick: acknowledgeAll }, `Acknowledge all ${total.toLocaleString("en")}`),
  );
  const showSensorChoices = createRenderer(sensorFilter, (names) =>
    ["", ...names].map((value) => h("option", { value, selected: value === view.sensor }, value || "At any sensor")),
  );

  async function update(sensorNames) {
    if (sensorNames) showSensorChoices([...new Set([...sensorNames, view.sensor])].filter(Boolean));
    sensorFilter.hidden = !view.sensor && sensorFilter.length <= 2;
    const requestNumber = ++requestCount;
    const scope = { sensor: sensor ?? (view.sensor || null), kind: view.kind || null };
    const [alarms, counts] = await Promise.all([
      getLiveJson("alarms", { ...scope, state: view.state || null, offset: view.offset, limit: PAGE_SIZE }),
      getLiveJson("alarms", "counts", scope),
    ]);
    if (requestNumber !== requestCount) return;
    if (view.offset && !alarms.length) return goToOffset(view.offset - PAGE_SIZE);
    bulkRequest = { ...scope, up_to: counts.newest };
    const isFiltered = Boolean(view.state || view.kind || view.sensor);
    filters.hidden = !counts.all && !isFiltered;
    showAlarms({ alarms, isFiltered });
    showPager({ offset: view.offset, total: counts[view.state || "all"] });
    // Under another state filter, the button would also acknowledge alarms that are not shown.
    showBulkAction(["", "unacknowledged"].includes(view.state) ? counts.unacknowledged : 0);
  }

  const title = h("h2.section", "Alarms", bulkAction);
  return { element: h("section.alarms", { "aria-label": "Alarms" }, title, filters, list, pager), update };
}
