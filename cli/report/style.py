"""The page's style sheet."""

from warptune.cli.report.markup import Html

STYLE = Html("""
:root { color-scheme: only light; --ink: #1d2530; --dim: #566170; --line: #dde1e6; --link: #00629a; }
* { box-sizing: border-box; }
body { max-width: 1080px; margin: 0 auto; padding: 32px 24px; background: #f5f6f8; color: var(--ink);
  font: 15px/1.45 -apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif; overflow-wrap: anywhere;
  -webkit-text-size-adjust: 100%; }
h1 { font-size: 30px; line-height: 1.2; margin: 4px 0 12px; }
h2 { font-size: 22px; margin: 40px 0 4px; }
h3 { font-size: 17px; margin: 0 0 2px; }
h3 small { font-size: 14px; font-weight: normal; color: var(--dim); }
a { color: var(--link); }
nav { display: flex; flex-wrap: wrap; gap: 4px 20px; }
code, pre { font: 13px/1.4 ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; }
pre { margin: 6px 0; padding: 8px; background: #f5f6f8; white-space: pre-wrap; }
p { margin: 4px 0; }
p:empty, .legend:empty, .pair:empty { display: none; }
.source, .note, .cut, footer { color: var(--dim); font-size: 14px; }
.cut { font-style: italic; }
footer { margin-top: 32px; }
article, .tiles > div { background: white; border: 1px solid var(--line); border-radius: 8px; padding: 16px 20px; }
article { margin: 14px 0; }
.tiles { display: grid; grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 14px; margin: 22px 0 14px; }
dt { font-weight: 600; }
dd { margin: 0; color: var(--dim); font-size: 13px; }
dd.figure { font-size: 32px; font-weight: 700; line-height: 1.25; color: var(--ink); }
.alert { margin: 8px 0; padding: 10px 14px; background: #fff4e0; border-left: 4px solid #d55e00; }
.remarks { margin: 12px 0; padding-left: 20px; }
.pair { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 4px 40px; }
figure { margin: 10px 0; }
figcaption { font-weight: 600; }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; margin: 2px 0 4px; padding: 0; list-style: none;
  font-size: 13px; }
.legend b { margin-right: 4px; font-family: "DejaVu Sans", "Segoe UI Symbol", sans-serif; font-weight: normal; }
svg { display: block; width: 100%; height: auto; }
.narrow { display: none; }
summary { cursor: pointer; }
article > details > summary { color: var(--link); margin-top: 4px; }
.scroll { overflow: auto; margin-top: 6px; }
.long .scroll, details > .scroll { max-height: 520px; }
table { width: 100%; border-collapse: collapse; font-size: 14px; overflow-wrap: break-word; }
td > :not(a) { overflow-wrap: anywhere; }
th { position: sticky; top: 0; background: white; color: var(--dim); font-size: 13px; white-space: nowrap; }
th, td { padding: 5px 16px 5px 0; text-align: left; vertical-align: top; }
td { border-top: 1px solid var(--line); min-width: 7.5em; }
.n + :not(.n) { padding-left: 12px; }
td:last-child:not(.n) { min-width: 14em; padding-right: 0; }
.n { min-width: 0; text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
@media (max-width: 760px) {
  body { padding: 16px 8px; }
  h1 { font-size: 23px; }
  article, .tiles > div { padding: 12px 10px; }
  .tiles { grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 8px; }
  dd.figure { font-size: 26px; }
  .pair { grid-template-columns: minmax(0, 1fr); }
  .plot { max-width: 480px; }
  thead { display: none; }
  table, tbody { display: block; overflow-wrap: anywhere; }
  tr:first-child { border-top: 0; }
  tr { display: flex; flex-wrap: wrap; gap: 0 14px; padding: 6px 0; border-top: 1px solid var(--line); }
  tr > td { min-width: 0 !important; padding: 0 !important; border: 0; text-align: left; }
  td::before { content: attr(data-of) " "; color: var(--dim); font-size: 12px; }
  td:has(details) { flex-basis: 100%; }
  td:has(details)::before { content: none; }
  .wide { display: none; }
  .narrow { display: block; }
}
@media print {
  body { background: white; }
  figure { break-inside: avoid; }
  .scroll { max-height: none !important; }
}
""")
