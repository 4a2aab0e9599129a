//! Reads only the wanted members of a struct from files written before the struct grew.
//!
//! DataFusion casts such a struct to today's type before taking a member, and so reads all of it.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::{CastExpr, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory,
};

#[derive(Debug)]
pub struct MemberAdapterFactory;

impl PhysicalExprAdapterFactory for MemberAdapterFactory {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        Ok(Arc::new(MemberAdapter {
            default: DefaultPhysicalExprAdapterFactory.create(table, file.clone())?,
            file,
        }))
    }
}

#[derive(Debug)]
struct MemberAdapter {
    default: Arc<dyn PhysicalExprAdapter>,
    file: SchemaRef,
}

impl MemberAdapter {
    /// The arguments of `get_field` without the cast, if the file has the member in its final type.
    fn without_cast(&self, expr: &Arc<dyn PhysicalExpr>) -> Option<Vec<Arc<dyn PhysicalExpr>>> {
        let call = expr.downcast_ref::<ScalarFunctionExpr>().filter(|call| call.name() == "get_field")?;
        let (base, names) = call.args().split_first()?;
        let stored = base.downcast_ref::<CastExpr>()?.expr();
        let member = names.iter().try_fold(stored.data_type(&self.file).ok()?, |parent, name| {
            let DataType::Struct(members) = parent else { return None };
            Some(members.find(name.downcast_ref::<Literal>()?.value().try_as_str()??)?.1.data_type().clone())
        })?;
        (member == *call.return_type()).then(|| [stored].into_iter().chain(names).cloned().collect())
    }
}

impl PhysicalExprAdapter for MemberAdapter {
    fn rewrite(&self, expr: Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
        let narrow = |expr: Arc<dyn PhysicalExpr>| match self.without_cast(&expr) {
            Some(arguments) => expr.with_new_children(arguments).map(Transformed::yes),
            None => Ok(Transformed::no(expr)),
        };
        Ok(self.default.rewrite(expr)?.transform_up(narrow)?.data)
    }
}
