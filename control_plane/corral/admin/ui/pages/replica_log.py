"""The end of a replica's log. It is for admins, since an engine may log prompts."""

from corral.admin.deployment_views import deployment_detail
from corral.admin.ui.context import KEEPALIVE_URL, Page, PageContext
from corral.admin.ui.deployment_page import name_in
from corral.admin.ui.routes import page
from corral.fleet import replica_logs


@page("/deployments/{name:str}/replicas/{replica:str}", "change")
async def show(ctx: PageContext) -> Page:
    name, replica = name_in(ctx), ctx.request.path_params["replica"]
    log, is_current = await replica_logs.read_log(ctx.fleet, name, replica)
    detail = await ctx.fleet.read(deployment_detail, name)
    is_following = bool(ctx.query.get("follow"))
    values = {
        "deployment": name,
        "name": replica,
        "replica": next((one for one in (*detail.replicas, *detail.ended_replicas) if one.name == replica), None),
        "log": log,
        "is_current": is_current,
        "is_following": is_following,
    }
    # Only on request, since each update asks its controller for a copy, and moves the text that is being read.
    return Page("replica_log.html", values, live=None if is_following else KEEPALIVE_URL)
