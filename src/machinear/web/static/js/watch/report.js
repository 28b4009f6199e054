// The button and dialog that open or download the weekly report.

import { buildUrl } from "../api.js";
import { createIcon, h, openDialog } from "../dom.js";
import { renderField, renderSelect } from "../widgets.js";

const PAST_WEEK_COUNT = 12;

/** Returns the local midnight that began the Monday `weeksAgo` weeks before this week's. */
function getMonday(weeksAgo) {
  const today = new Date();
  const daysSinceMonday = (today.getDay() + 6) % 7;
  return new Date(today.getFullYear(), today.getMonth(), today.getDate() - daysSinceMonday - 7 * weeksAgo);
}

function openReportDialog(sensor) {
  const choices = [[0, "The last 7 days"]];
  for (let weeksAgo = 1; weeksAgo <= PAST_WEEK_COUNT; weeksAgo++) {
    choices.push([weeksAgo, `The week from ${getMonday(weeksAgo).toLocaleDateString([], { dateStyle: "full" })}`]);
  }
  const weekSelect = renderSelect(choices, { onchange: updateLinks });
  const openLink = h("a.button.primary", { target: "_blank" }, "Open");
  const downloadLink = h("a.button", { download: "weekly-report.html" }, createIcon("download"), "Download");

  function updateLinks() {
    const weeksAgo = Number(weekSelect.value);
    const period = weeksAgo ? { since: getMonday(weeksAgo) / 1000, until: getMonday(weeksAgo - 1) / 1000 } : {};
    openLink.href = buildUrl("report", { sensor, ...period });
    downloadLink.href = openLink.href;
  }

  updateLinks();
  openDialog("Weekly report", h(".menu", renderField("Week", weekSelect), h(".row.even", downloadLink, openLink)));
}

/** Without a `sensor`, the report covers all of them. */
export const createReportButton = (sensor) =>
  h("button", { onclick: () => openReportDialog(sensor) }, createIcon("clock"), "Weekly report");
