# config/config.yaml has the default settings. A --configfile that names its own data does not inherit them.
if not (workflow.configfiles and "data" in config):

    configfile: Path(workflow.basedir, "config", "config.yaml")


include: "workflow/rules/pipeline.smk"


rule all:
    input:
        get_final_output,
    localrule: True
