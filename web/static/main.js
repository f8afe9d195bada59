// Pages work as plain HTML. These modules keep them current, and spare them reloads.

import "./filters.js";
import "./forms.js";
import "./selection.js";
import "./theme.js";
import { follow } from "./live.js";

follow();
